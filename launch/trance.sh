#!/usr/bin/env bash
# GRPO on TRANCE, on 8 GPUs. Flags pass through, and win over trance.yaml.
# For the number of ranks and for several machines, see distributed.sh.
set -euo pipefail
launch=$(dirname "${BASH_SOURCE[0]}")
RANKS=${RANKS:-7} exec "$launch/distributed.sh" train --config "$launch/trance.yaml" "$@"
