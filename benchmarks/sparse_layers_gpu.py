"""Sparse layers on a GPU against dense float32 (without TF32) and torch.sparse (cuSPARSE). scripts/gpu.sh runs this.

A time is for a whole layer call, forward and backward. "Graph" replays ours from a CUDA graph, without Python's cost.
"""

import argparse
import warnings

import torch
from harness import hardware, interleaved_medians, print_table
from sparse_layers import TorchCsr, speed_row, torch_csr_by_hand, training_call

from fastsparana.sparse.layers import SparseConv2d, SparseLinear


def graphed(layer, x):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call = training_call(layer, x)
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    graph.operands = call  # the graph holds only their addresses
    return graph.replay


def main(device, calls):
    def medians(layer, x, others):
        contenders = {"dense": training_call(layer.to_dense(), x), "ours": training_call(layer, x), **others}
        if x.is_cuda:
            contenders["graph"] = graphed(layer, x)
        seconds = interleaved_medians(contenders, rounds=min(calls, 9), calls=calls, device=device)
        return {"graph": float("nan"), **seconds}

    print(hardware(device), end="\n\n")
    rows = []
    for n_in, n_out in ((4096, 4096), (768, 3072)):
        for sparsity in (0.8, 0.9, 0.95, 0.99):
            layer, x = SparseLinear(n_in, n_out, sparsity, device=device), torch.randn(256, n_in, device=device)
            others = {"torch CSR": training_call(TorchCsr(layer), x), "torch CSR by hand": torch_csr_by_hand(layer, x)}
            seconds = medians(layer, x, others)
            lead = f"{min(seconds[name] for name in others) / seconds['ours']:.1f}×"
            rows.append([f"{n_in}→{n_out}", f"{sparsity:.0%}", *speed_row(seconds, ["ours", "graph", *others]), lead])
    print_table(["Batch 256", "Sparsity", "Dense, ms", "Ours, ms", "Ours", "Graph", *others, "Ours over torch"], rows)

    rows, x = [], torch.randn(32, 128, 14, 14, device=device)
    for sparsity in (0.9, 0.95, 0.99):
        seconds = medians(SparseConv2d(128, 128, 3, sparsity, padding=1, device=device), x, {})
        rows.append([f"{sparsity:.0%}", *speed_row(seconds, ["ours", "graph"])])
    print_table(["3×3, 128 channels, 14×14, batch 32", "Dense, ms", "Ours, ms", "Ours", "Graph"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--calls", type=int, default=20, help="calls in each timed turn")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    main(arguments.device, arguments.calls)
