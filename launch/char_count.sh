#!/usr/bin/env bash
# GRPO on char_count, on 1 GPU. Flags pass through, and win over char_count.yaml.
# For the number of ranks and for several machines, see distributed.sh.
set -euo pipefail
launch=$(dirname "${BASH_SOURCE[0]}")
RANKS=${RANKS:-1} exec "$launch/distributed.sh" train --config "$launch/char_count.yaml" \
    --reward_funcs "$launch/char_count_reward.py:last_boxed" "$@"
