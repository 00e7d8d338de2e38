#!/usr/bin/env bash
# Installs the package into .venv and runs the demo. Flags go to `vlm-grpo demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/install.sh"
PATH="$root/.venv/bin:$PATH" exec vlm-grpo demo "$@"
