"""Sparse layers on a GPU against dense ones and torch.sparse (cuSPARSE). scripts/gpu.sh runs this.

A time is for a whole layer call from Python. "Graphed" replays both contenders from CUDA graphs, without Python's cost.
float32 is without TF32, and bfloat16 layers have weights of that type.
"""

import warnings
from copy import deepcopy

import torch
from harness import interleaved_medians, print_table
from sparse_layers import TorchCsr, torch_csr_by_hand, training_call

from fastsparana.sparse.layers import SparseConv2d, SparseLinear

CALLS = 10  # in each timed turn


def inference_call(layer, x):
    return torch.no_grad()(lambda: layer(x))


def repeated(call):
    def turn():
        for _ in range(CALLS):
            call()

    return turn


def graphed(make_call, layer, x):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        turn = repeated(make_call(layer, x))
        turn()
        graph.capture_begin()
        turn()
        graph.capture_end()
    torch.cuda.synchronize()
    graph.operands = turn  # the graph holds only their addresses
    return graph.replay


def microseconds(layer, x, make_call=training_call, **others):
    turns = {name: repeated(call) for name, call in others.items()}
    for kind, dtype in (("", torch.float32), (" bf16", torch.bfloat16)):
        for name, make in (("dense", layer.to_dense), ("ours", lambda: deepcopy(layer))):
            turns[name + kind] = repeated(make_call(make().to(dtype), x.to(dtype)))
            turns[f"{name}{kind} graphed"] = graphed(make_call, make().to(dtype), x.to(dtype))
    return {name: 1e6 * seconds / CALLS for name, seconds in interleaved_medians(turns, 9, device="cuda").items()}


AGAINST_DENSE = ["Dense float32, µs", "Ours", "Graphed", "Dense bfloat16, µs", "Ours", "Graphed"]


def against_dense(times):
    cells = []
    for kind in ("", " bf16"):
        ratios = (times[f"dense{kind}{how}"] / times[f"ours{kind}{how}"] for how in ("", " graphed"))
        cells += [f"{times['dense' + kind]:.0f}", *(f"{ratio:.2f}×" for ratio in ratios)]
    return cells


def linear():
    rows = []
    for n_in, n_out, samples in ((768, 3072, 256), (768, 3072, 4096), (4096, 4096, 256)):
        for sparsity in (0.7, 0.8, 0.9, 0.95, 0.99):
            layer, x = SparseLinear(n_in, n_out, sparsity, device="cuda"), torch.randn(samples, n_in, device="cuda")
            times = microseconds(layer, x, csr=training_call(TorchCsr(layer), x), by_hand=torch_csr_by_hand(layer, x))
            leads = (f"{times[name] / times['ours']:.1f}×" for name in ("csr", "by_hand"))
            rows.append([f"{n_in}→{n_out}, {samples}", f"{sparsity:.0%}", *against_dense(times), *leads])
    header = ["Layer, batch", "Sparsity", *AGAINST_DENSE, "Over torch CSR", "Over CSR by hand"]
    print_table(header, rows)


def convolution():
    rows, x = [], torch.randn(256, 256, 14, 14, device="cuda")
    for sparsity in (0.9, 0.95, 0.99):
        layer = SparseConv2d(256, 256, 3, sparsity, padding=1, device="cuda")
        rows.append([f"{sparsity:.0%}", *against_dense(microseconds(layer, x))])
    print_table(["3×3, 256 channels, 14×14, batch 256", *AGAINST_DENSE], rows)


def few_rows():
    rows = []
    for sparsity in (0.7, 0.9):
        weight = torch.nn.Linear(4096, 11008, device="cuda")
        layer = SparseLinear.from_dense(weight, torch.rand_like(weight.weight) > sparsity)
        for samples in (1, 4, 8):
            times = microseconds(layer, torch.randn(samples, 4096, device="cuda"), inference_call)
            rows.append([samples, f"{sparsity:.0%}", *against_dense(times)])
    print_table(["Rows, 4096→11008, forward only", "Sparsity", *AGAINST_DENSE], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    linear()
    convolution()
    few_rows()
