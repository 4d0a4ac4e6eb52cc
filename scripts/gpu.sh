#!/usr/bin/env bash
# Tests and times every plug-in on this machine's GPU, and writes the tables into nbs/gpu.md.
#
#   scripts/gpu.sh [kernels] [learners] [sparse] [ensembles] [sbp] [trees]
#
# Each part is sized for under ten minutes, and with none named all run. The ensembles and trees read FASTSPARANA_DATA.
# PYTHON_WITH_PACKAGES names an interpreter that has the development packages already, so that nothing is installed.
set -euo pipefail
if [ -n "${FASTSPARANA_DATA:-}" ]; then
  FASTSPARANA_DATA="$(cd "$FASTSPARANA_DATA" && pwd)"
fi
if [ -n "${PYTHON_WITH_PACKAGES:-}" ]; then
  cd "$(dirname "$0")/.."
  export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
else
  source "$(dirname "$0")/install.sh" "[dev]"
fi
python="${PYTHON_WITH_PACKAGES:-python}"
unset TRITON_INTERPRET
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1

"$python" -c 'import torch; raise SystemExit(None if torch.cuda.is_available() else "torch sees no CUDA device.")'
workers=$("$python" -c 'import os; print(min(os.cpu_count() or 1, 6))')

[ $# -gt 0 ] || set -- kernels learners sparse ensembles sbp trees
for part in "$@"; do
  case "$part" in
    kernels) "$python" -m pytest --quiet --numprocesses "$workers" tests/kernels/test_cuda.py --slow ;;
    learners) "$python" -m pytest --quiet --numprocesses "$workers" tests/devices --device cuda --slow ;;
    sparse) "$python" benchmarks/publish.py sparse sparse_layers_gpu.py ;;
    ensembles) "$python" benchmarks/publish.py ensembles ensemble.py tabular mlp models --device cuda ;;
    sbp) "$python" benchmarks/publish.py sbp sbp.py --device cuda ;;
    trees) "$python" benchmarks/publish.py trees tree_speed.py lstm --device cuda ;;
    *) echo "There is no part '$part'. The top of $0 lists them." >&2; exit 2 ;;
  esac
done
