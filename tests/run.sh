#!/usr/bin/env bash
# Installs all that the tests need, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/install.sh test

if ! command -v chromium chromium-browser google-chrome >/dev/null; then
  if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null
  else
    echo "Chromium is not on PATH, so the report's browser tests will be skipped." >&2
  fi
fi

# Two workers of one thread each. A file stays on one worker, since its tests share engines and launches.
# By default the files with the fewest tests would start last, and those are the slowest.
export PATH="$PWD/.venv/bin:$PATH" OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts compiles torch from source
exec pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15 "$@"
