#!/usr/bin/env bash
# The supervised warm start on TRANCE, on 8 GPUs. Flags pass through, and win over trance_sft.yaml.
# For the number of ranks and for several machines, see distributed.sh.
set -euo pipefail
launch=$(dirname "${BASH_SOURCE[0]}")
RANKS=${RANKS:-8} exec "$launch/distributed.sh" sft --config "$launch/trance_sft.yaml" "$@"
