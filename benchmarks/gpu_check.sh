#!/usr/bin/env bash
# Checks the GPU code on one GPU of 80 GB, with random models. See "On a GPU" in docs/performance.md.
#
#   benchmarks/gpu_check.sh                 all parts, going on after one that fails
#   benchmarks/gpu_check.sh parity train    only those parts; --help lists them
#
# It needs no network, no vLLM and no install of this package: only torch 2.11 or later with torchvision, accelerate,
# peft and a C compiler for Triton. Put whatever else the machine lacks in a folder of wheels, and name it in WHEELS:
#   transformers trl datasets dill multiprocess qwen-vl-utils math-verify latex2sympy2_extended antlr4-python3-runtime
#   ijson deepspeed (built with `pip wheel --no-deps`) hjson pydantic, and what pydantic needs
set -euo pipefail
wheels=${WHEELS:+$(realpath "$WHEELS")}
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
gpus=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*} HF_HUB_OFFLINE=1

if [ -n "$wheels" ]; then
  libraries=$(mktemp -d)
  trap 'rm -rf "$libraries"' EXIT
  "$python" -m pip install --quiet --no-index --no-deps --target "$libraries" "$wheels"/*.whl
  export PYTHONPATH=$libraries${PYTHONPATH:+:$PYTHONPATH}
fi
"$python" -m benchmarks.gpu_check "$@"
