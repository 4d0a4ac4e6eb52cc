#!/bin/sh
# Test and time the sparse CUDA kernels on this machine's GPU.
# Needs torch with Triton, NumPy and pytest, and not fastai. PYTHON names the interpreter.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
unset TRITON_INTERPRET

"$python" - <<'CHECK'
import importlib.util, sys

missing = [name for name in ("torch", "triton", "numpy", "pytest") if not importlib.util.find_spec(name)]
if missing:
    sys.exit(f"Install these first: {sys.executable} -m pip install {' '.join(missing)}")
import torch

if not torch.cuda.is_available():
    sys.exit("torch sees no CUDA device. Without one, `pytest tests/kernels/test_triton.py` checks the same kernels.")
CHECK

"$python" -m pytest -q --noconftest tests/kernels/test_cuda.py
"$python" benchmarks/sparse_layers_gpu.py
