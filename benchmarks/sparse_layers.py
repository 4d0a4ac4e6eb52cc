"""Sparse layers on the CPU against dense ones and against other sparse libraries.

    OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 python benchmarks/sparse_layers.py PART...

A time is for a whole layer call, forward and backward, with the gradients of the input, the weights and the bias.
sparseprop and sparselab take part if they are installed. They read the number of threads from OMP_NUM_THREADS.
"""

import argparse
import importlib.util
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from harness import hardware, interleaved_medians, print_table
from torch import nn

from fastsparana.sparse.layers import SparseConv2d, SparseLinear

SHAPES = [(768, 3072, 256), (4096, 4096, 256), (784, 300, 128)]
_SPARSELAB_LAYERS = []  # kept alive, since it caches transposes by `id`, which a later layer could be given


def training_call(layer, x):
    x = x.detach().requires_grad_()
    grad, inputs = torch.randn_like(layer(x)).contiguous(), [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), inputs, grad)


class TorchCsr(nn.Module):
    """torch's own sparse matrix, with its autograd."""

    def __init__(self, layer):
        super().__init__()
        self.matrix, self.bias = nn.Parameter(layer.to_sparse_csr()), layer.bias

    def forward(self, x):
        return torch.sparse.mm(self.matrix, x.T).T + self.bias


def torch_csr_by_hand(layer, x):
    """torch's three sparse kernels called directly, with the transposed matrix made beforehand and not timed."""
    matrix, bias, grad = layer.to_sparse_csr(), layer.bias.detach()[:, None], torch.randn_like(layer(x))
    transposed = matrix.t().to_sparse_csr()

    def call():
        lines, grads = x.T.contiguous(), grad.T.contiguous()
        values_grad = torch.sparse.sampled_addmm(matrix, grads, x, beta=0)
        return torch.addmm(bias, matrix, lines).T, (transposed @ grads).T, values_grad, grad.sum(0)

    return call


def peers(layer, x):
    calls = {"torch CSR": training_call(TorchCsr(layer), x), "torch CSR by hand": torch_csr_by_hand(layer, x)}
    if importlib.util.find_spec("sparseprop"):
        from sparseprop.modules import SparseLinear as Sparseprop

        calls["sparseprop"] = training_call(Sparseprop.from_dense(layer.to_dense()), x)
    if importlib.util.find_spec("sparselab"):
        from sparselab import SparseLinear as Sparselab

        _SPARSELAB_LAYERS.append(Sparselab(layer.in_features, layer.out_features, True, layer.sparsity))
        calls["sparselab"] = training_call(_SPARSELAB_LAYERS[-1], x)
    return calls


def numpy_products(n_in, n_out, samples):
    """The three dense products alone, in NumPy, whose BLAS is faster than torch's on some processors."""
    x, weight, grad = (torch.randn(shape).numpy() for shape in ((samples, n_in), (n_out, n_in), (samples, n_out)))
    products = [
        (x, weight.T, np.empty_like(grad)),
        (grad, weight, np.empty_like(x)),
        (grad.T, x, np.empty_like(weight)),
    ]
    return lambda: [np.matmul(*operands) for operands in products]


def medians(contenders, rounds=7):
    """Seconds per call. Quick contenders are repeated to fill turns of 30 ms."""
    repeats = {}
    for name, call in contenders.items():
        call()
        start = time.perf_counter()
        call()
        repeats[name] = max(1, round(0.03 / (time.perf_counter() - start)))

    def turn(name):
        for _ in range(repeats[name]):
            contenders[name]()

    turns = interleaved_medians({name: lambda name=name: turn(name) for name in contenders}, rounds, warmup=0)
    return {name: seconds / repeats[name] for name, seconds in turns.items()}


def speed_row(seconds, names):
    times = [f"{seconds[name] * 1e3:.3g}" for name in ("dense", "ours")]
    return [*times, *(f"{seconds['dense'] / seconds[name]:.1f}×" for name in names)]


def linear(args):
    rows = []
    for n_in, n_out, samples in SHAPES:
        x = torch.randn(samples, n_in)
        for sparsity in (0.7, 0.9, 0.95, 0.99):
            layer = SparseLinear(n_in, n_out, sparsity)
            others = peers(layer, x)
            calls = {"dense": training_call(layer.to_dense(), x), "ours": training_call(layer, x), **others}
            seconds = medians(calls, rounds=5 if n_in == 4096 else 9)
            lead = f"{min(seconds[name] for name in others) / seconds['ours']:.1f}×"
            rows.append([f"{n_in}→{n_out}", samples, f"{sparsity:.0%}", *speed_row(seconds, ["ours", *others]), lead])
    print_table(["Layer", "Batch", "Sparsity", "Dense, ms", "Ours, ms", "Ours", *others, "Ours over best peer"], rows)


def batches(args):
    layer, rows = SparseLinear(768, 3072, 0.9), []
    for samples in (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048):
        x = torch.randn(samples, 768)
        seconds = medians({"dense": training_call(layer.to_dense(), x), "ours": training_call(layer, x)})
        rows.append([samples, *speed_row(seconds, ["ours"])])
    print_table(["Batch, 768→3072 at 90%", "Dense, ms", "Ours, ms", "Speed"], rows)


@torch.no_grad()
def inference(args):
    layer, rows = SparseLinear(4096, 4096, 0.9), []
    dense = layer.to_dense()
    for samples in (1, 2, 4, 16, 256):
        x = torch.randn(samples, 4096)
        seconds = medians({"dense": lambda x=x: dense(x), "ours": lambda x=x: layer(x)}, rounds=11)
        rows.append([samples, *speed_row(seconds, ["ours"])])
    print_table(["Batch, 4096→4096 at 90%, forward only", "Dense, ms", "Ours, ms", "Speed"], rows)


def conv(args):
    rows = []
    for name, n_in, n_out, kernel, stride, size, sparsity in [
        *(("3×3, 128→128, 14×14", 128, 128, 3, 1, 14, sparsity) for sparsity in (0.7, 0.9, 0.95, 0.99)),
        ("3×3, 64→64, 56×56", 64, 64, 3, 1, 56, 0.95),
        ("3×3, stride 2, 128→256, 28×28", 128, 256, 3, 2, 28, 0.95),
        ("3×3, 512→512, 7×7", 512, 512, 3, 1, 7, 0.95),
        ("1×1, 256→1024, 14×14", 256, 1024, 1, 1, 14, 0.95),
    ]:
        layer = SparseConv2d(n_in, n_out, kernel, sparsity, stride=stride, padding=kernel // 2)
        x = torch.randn(32, n_in, size, size)
        seconds = medians({"dense": training_call(layer.to_dense(), x), "ours": training_call(layer, x)})
        rows.append([name, f"{sparsity:.0%}", *speed_row(seconds, ["ours"])])
    print_table(["Convolution, batch 32", "Sparsity", "Dense, ms", "Ours, ms", "Speed"], rows)


def step(args):
    import fastai.callback.progress  # noqa: F401  (adds no_bar)
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    from fastai.losses import CrossEntropyLossFlat

    from fastsparana.kernels.threads import scratch

    def learner(make_layer, samples):
        model = nn.Sequential(make_layer(784, 4096), nn.ReLU(), make_layer(4096, 4096), nn.ReLU(), make_layer(4096, 10))
        data = [(torch.randn(samples, 784), torch.randint(10, (samples,))) for _ in range(4)]
        return Learner(DataLoaders(data, [], device="cpu"), model, loss_func=CrossEntropyLossFlat())

    def epoch(learn):
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)

    def stored_bytes(learn):
        state = [each for entry in learn.opt.state.values() for each in entry.values() if torch.is_tensor(each)]
        grads = [parameter.grad for parameter in learn.model.parameters()]
        return sum(each.nbytes for each in (*learn.model.state_dict().values(), *grads, *state))

    rows = []
    for samples in (64, 256):
        learners = {
            "dense": learner(nn.Linear, samples),
            "ours": learner(lambda *shape: SparseLinear(*shape, 0.95), samples),
        }
        epochs = interleaved_medians({name: lambda each=each: epoch(each) for name, each in learners.items()}, 5)
        dense, ours = (stored_bytes(each) for each in learners.values())
        memory = [*(f"{each / 1e6:.1f}" for each in (dense, ours)), f"{ours / dense:.3f}×"]
        times = speed_row({name: seconds / 4 for name, seconds in epochs.items()}, ["ours"])
        rows.append([samples, *times, *memory, f"{scratch()[0].nbytes / 1e6:.1f}"])
    print_table(["Batch", "Dense, ms", "Ours, ms", "Speed", "Dense, MB", "Ours, MB", "Bytes", "Scratch, MB"], rows)


def huge(args):
    """Run this alone: it reads the peak of the whole process, on Linux."""

    def megabytes(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024 / 1e6

    before = megabytes("VmRSS:")
    layer, x = SparseLinear(200_000, 200_000, 1 - 1e-4), torch.randn(64, 200_000)
    optimizer = torch.optim.Adam(layer.parameters())

    def train():
        layer(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = interleaved_medians({"ours": train}, rounds=3)["ours"]
    row = [f"{layer.nnz:,}", f"{seconds * 1e3:.0f}", f"{megabytes('VmHWM:') - before:.0f}"]
    print_table(["Weights of 200,000→200,000", "Adam step at batch 64, ms", "Peak beyond the imports, MB"], [row])


def break_even(args):
    import matplotlib.pyplot as plt

    sparsities, curves = (0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95), {}
    for sparsity in sparsities:
        for n_in, n_out, samples in (SHAPES[0], SHAPES[2], (128, 128, 64)):
            layer, x = SparseLinear(n_in, n_out, sparsity), torch.randn(samples, n_in)
            calls = {"nn.Linear": training_call(layer.to_dense(), x), "ours": training_call(layer, x)}
            if n_in == 768:
                calls["NumPy's three products"] = numpy_products(n_in, n_out, samples)
            seconds = medians(calls)
            for baseline in sorted(seconds.keys() - {"ours"}, reverse=True):
                name = f"{n_in}→{n_out}, batch {samples}, against {baseline}"
                curves.setdefault(name, []).append(seconds[baseline] / seconds["ours"])
        layer, x = SparseConv2d(128, 128, 3, sparsity, padding=1), torch.randn(32, 128, 14, 14)
        seconds = medians({"dense": training_call(layer.to_dense(), x), "ours": training_call(layer, x)})
        name = "3×3, 128 channels, 14×14, batch 32, against nn.Conv2d"
        curves.setdefault(name, []).append(seconds["dense"] / seconds["ours"])

    rows, axes = [], plt.subplots(figsize=(7.5, 4.5), layout="constrained")[1]
    for name, speeds in curves.items():
        rows.append([name, *(f"{each:.1f}×" for each in speeds), crossing(sparsities, speeds)])
        axes.plot([100 * each for each in sparsities], speeds, marker="o", markersize=3, label=name)
    print_table(["Layer", *(f"{each:.0%}" for each in sparsities), "Break-even"], rows)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Sparsity, %", ylabel="Speed against dense, forward and backward", yscale="log")
    axes.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5×", "1×", "2×", "5×", "10×", "20×"])
    axes.legend(fontsize=8)
    if args.plot:
        axes.figure.savefig(args.plot, dpi=110)


def crossing(sparsities, speeds):
    """The sparsity from which ours stays ahead. Its time is close to linear in the sparsity."""
    behind = [i for i, speed in enumerate(speeds) if speed < 1]
    if not behind:
        return "0%"
    if behind[-1] == len(speeds) - 1:
        return f"above {sparsities[-1]:.0%}"
    pair = slice(behind[-1], behind[-1] + 2)
    return f"{np.interp(-1, -1 / np.array(speeds[pair]), sparsities[pair]):.0%}"


if __name__ == "__main__":
    functions = (linear, batches, inference, conv, step, huge, break_even)
    parts = {each.__name__.replace("_", "-"): each for each in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--plot", help="where break-even saves its plot")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.manual_seed(0)
    print(hardware(), end="\n\n")
    for part in arguments.parts:
        parts[part](arguments)
