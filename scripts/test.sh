#!/usr/bin/env bash
# Installs the development tools, then runs the tests and the notebooks.
# With --slow as its first argument it also runs those that take long or download. Other arguments go to pytest.
set -euo pipefail
if [ -n "${FASTSPARANA_DATA:-}" ]; then
  FASTSPARANA_DATA="$(cd "$FASTSPARANA_DATA" && pwd)"
fi
source "$(dirname "$0")/install.sh" "[dev]"
# The workers fill the cores, so more threads would only compete.
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1
workers=$(python -c 'import os; print(min(os.cpu_count() or 1, 4))')
slow=""
[ "${1:-}" != --slow ] || slow=1
pytest --quiet --numprocesses "$workers" --dist loadfile "$@"
pytest --quiet --numprocesses "$workers" tests/devices --device standin ${slow:+--slow}
nbdev-test --n-workers "$workers" ${slow:+--flags slow}
