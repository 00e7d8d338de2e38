#!/usr/bin/env bash
# On a machine with a GPU of 80 GB or more: checks the shared prompt's bf16 parity with padded rows, then prints the speed ratios,
# on random models of Qwen2-VL-2B's and Qwen2.5-VL-3B's sizes. The first part needs only torch and Transformers.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
gpus=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*}
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "This check needs a CUDA GPU.")'

models=(qwen2-vl-2b qwen2.5-vl-3b)
for model in "${models[@]}"; do "$python" -m benchmarks.packing --model "$model" "$@"; done
if ! "$python" -c 'import vlm_grpo.training.trainer' 2>/dev/null; then
  echo "The trainer's requirements are not installed, so there is no comparison with stock TRL: launch/install.sh" >&2
  exit 0
fi
for model in "${models[@]}"; do "$python" -m benchmarks.step --model "$model" "$@"; done
