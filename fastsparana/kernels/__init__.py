"""Hand-written kernels: Numba for the CPU, Triton for CUDA. Nothing here imports fastai."""
