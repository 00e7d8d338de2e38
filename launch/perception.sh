#!/usr/bin/env bash
# GRPO with the perception term, on 4 GPUs. Flags pass through, and win over perception.yaml.
# For the number of ranks and for several machines, see distributed.sh.
set -euo pipefail
launch=$(dirname "${BASH_SOURCE[0]}")
RANKS=${RANKS:-4} exec "$launch/distributed.sh" train --config "$launch/perception.yaml" "$@"
