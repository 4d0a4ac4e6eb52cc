"""Speed and memory of ensembles, as whole Learner steps on one thread.

python benchmarks/ensemble.py {tabular,heads,mlp,shuffle,scaling,stopped,models,memory} [--device cuda]

`tabular` and `stopped` read the Adult table from FASTSPARANA_DATA. On a GPU, or with --learners, only some of the
separate Learners are timed and the time is scaled to n, since they run one after another.
"""

import argparse
import copy
from functools import partial
from itertools import pairwise, product

import fastai.callback.progress  # noqa: F401
import pandas as pd
import torch
import torch.nn.functional as F
from fastai.basics import SGD, Adam, Callback, CrossEntropyLossFlat, DataLoaders, Learner, MSELossFlat, TfmdDL, noop
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, TabularModel, tabular_learner
from fastai.vision.all import resnet18, vision_learner
from harness import data_file, hardware, interleaved_medians, print_table
from sklearn.model_selection import KFold
from torch import nn
from torch.utils.data import TensorDataset

from fastsparana.core.memory import peak_memory
from fastsparana.ensemble.learner import ensemble_learner

BATCH = 16


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class OwnMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.last(F.relu(self.second(F.relu(self.first(x)))))


def convnet(dimensions, *channels):
    conv, norm, pool = (getattr(nn, f"{name}{dimensions}d") for name in ("Conv", "BatchNorm", "AdaptiveAvgPool"))
    pairs = pairwise(channels)
    body = [layer for a, b in pairs for layer in (conv(a, b, 3, padding=1), norm(b), nn.ReLU())]
    return nn.Sequential(*body, pool(1), nn.Flatten(), nn.Linear(channels[-1], 4))


def transformer(width, length):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(width * length, 4))


class Recurrent(nn.Module):
    def __init__(self, kind, inputs, hidden):
        super().__init__()
        self.rnn, self.head = kind(inputs, hidden, batch_first=True), nn.Linear(hidden, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.decoder = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.decoder.weight = self.words.weight

    def forward(self, x):
        return self.decoder(self.words(x).mean(1).tanh())


def floats(*shape):
    return lambda size: [torch.randn(size, *shape)]


def words(size):
    return [torch.randint(20, (size, 3))]


SMALL = {
    "MLP 16-32-32-4": (partial(mlp, 16, 32, 32, 4), floats(16)),
    "Conv1d 2-8-8 with BatchNorm, length 16": (partial(convnet, 1, 2, 8, 8), floats(2, 16)),
    "Conv2d 1-4-8 with BatchNorm, 8×8": (partial(convnet, 2, 1, 4, 8), floats(1, 8, 8)),
    "fastai's tabular model, layers 32 and 16": (
        partial(TabularModel, [(20, 4)] * 3, 5, 4, [32, 16]),
        lambda size: [*words(size), torch.randn(size, 5)],
    ),
    "Transformer layer, width 16, 8 tokens": (partial(transformer, 16, 8), floats(8, 16)),
    "LSTM 8-16, 8 steps": (partial(Recurrent, nn.LSTM, 8, 16), floats(8, 8)),
    "GRU 8-16, 8 steps": (partial(Recurrent, nn.GRU, 8, 16), floats(8, 8)),
    "Tied embedding 20×16": (Tied, words),
}
LARGE = {
    "MLP 784-512-512-4": (partial(mlp, 784, 512, 512, 4), floats(784)),
    "MLP 784-120-4": (partial(mlp, 784, 120, 4), floats(784)),
    "Conv2d 3-8-8, 16×16": (partial(convnet, 2, 3, 8, 8), floats(3, 16, 16)),
    "Conv2d 3-32-32, 8×8": (partial(convnet, 2, 3, 32, 32), floats(3, 8, 8)),
    "Conv2d 3-32-32, 16×16": (partial(convnet, 2, 3, 32, 32), floats(3, 16, 16)),
    "Conv2d 3-128-128, 8×8": (partial(convnet, 2, 3, 128, 128), floats(3, 8, 8)),
    "Transformer layer, width 64, 32 tokens": (partial(transformer, 64, 32), floats(32, 64)),
    "LSTM 32-64, 32 steps": (partial(Recurrent, nn.LSTM, 32, 64), floats(32, 32)),
}


class PlainVmap(nn.Module):
    """The recipe of torch's model ensembling tutorial."""

    def __init__(self, members):
        super().__init__()
        stacks = torch.func.stack_module_state(members)[0]
        self.names, self.stacks = list(stacks), nn.ParameterList(stacks.values())
        self.template = [copy.deepcopy(members[0]).to("meta")]

    def forward(self, x):
        call = partial(torch.func.functional_call, self.template[0])
        return torch.vmap(call, in_dims=(0, None))(dict(zip(self.names, self.stacks, strict=True)), x)


def vmap_loss(predictions, y):
    return torch.vmap(F.mse_loss, in_dims=(0, None))(predictions, y).sum()


class Loop(nn.ModuleList):
    def forward(self, *xs):
        return torch.stack([member(*xs) for member in self])


def loop_loss(predictions, y):
    return F.cross_entropy(predictions.flatten(0, 1), y.repeat(len(predictions))) * len(predictions)


def loaders(tensors, device):
    """Shuffled training batches from in-memory tensors, and no validation."""
    train = TfmdDL(TensorDataset(*tensors), bs=BATCH, shuffle=True, drop_last=True, num_workers=0)
    return DataLoaders(train, TfmdDL([], bs=BATCH, num_workers=0), device=device)


def regression(steps, device):
    return loaders([torch.randn(steps * BATCH, 16), torch.randn(steps * BATCH, 1)], device)


def epoch_of(*learners):
    for learn in learners:
        learn.remove_cb(learn.progress).logger = noop
    return lambda: [learn.fit(1) for learn in learners]


def milliseconds(seconds, steps):
    return f"{1000 * seconds / steps:.2f}"


def separate_learners(build, n, args):
    """An epoch of separate Learners, and the factor from its time to that of `n`."""
    count = min(n, args.learners or (n if args.device == "cpu" else 2))
    return epoch_of(*(build(i) for i in range(count))), n / count


def adult(bs, device, n_folds=0, fold=0):
    """Adult's training and validation rows or, with `n_folds`, what a Learner for one fold has of them."""
    table = pd.read_csv(data_file("tabular/adult.csv.gz")).query("split != 'test'")
    if n_folds:
        table = table.drop(table.query("split == 'train'").index[fold::n_folds])
    table = table.reset_index(drop=True)
    valid_idx = table.index[table.pop("split") != "train"].tolist()
    numbers = list(table.select_dtypes("number"))
    columns = {"cat_names": [name for name in table if name not in (*numbers, "income")], "cont_names": numbers}
    return TabularDataLoaders.from_df(
        table, procs=[Categorify, Normalize], y_names="income", valid_idx=valid_idx, bs=bs, device=device, **columns
    )


def products_alone(dls, n):
    """The batched matrix products of one epoch of `n` members, on tensors that are at hand."""
    layers = [each for each in tabular_learner(dls).model.modules() if isinstance(each, nn.Linear)]
    empty, bs = partial(torch.randn, n, device=dls.device), dls.train.bs
    shapes = [((bs, each.in_features), each.weight.shape, (bs, each.out_features)) for each in layers]
    operands = [[empty(*shape) for shape in (*each, *each)] for each in shapes]

    def epoch():
        for step in range(len(dls.train) + len(dls.valid)):
            for x, weight, dy, dx, dweight, y in operands:
                torch.bmm(x, weight.mT, out=y)
                if step < len(dls.train):
                    torch.bmm(dy, weight, out=dx)
                    torch.bmm(dy.mT, x, out=dweight)

    return epoch


def bench_tabular(args):
    rows = []
    for n, bs in product(args.members or [32], args.batches):
        dls = adult(bs, args.device)
        build = partial(ensemble_learner, dls, partial(tabular_learner, dls), n, backend=args.backend)
        shared, factor = separate_learners(lambda _, dls=dls: tabular_learner(dls), n, args)
        folds, _ = separate_learners(lambda i, n=n, bs=bs: tabular_learner(adult(bs, args.device, n, i)), n, args)
        contenders = {
            "Shared": shared,
            "Shared, ensemble": epoch_of(build()),
            "Folds": folds,
            "Folds, ensemble": epoch_of(build(data=KFold(n, shuffle=True, random_state=0))),
            "floor": products_alone(dls, n),
        }
        seconds = interleaved_medians(contenders, args.rounds, device=args.device)
        for data in ("Shared", "Folds"):
            separate, ours = factor * seconds[data], seconds[f"{data}, ensemble"]
            floor = seconds["floor"] * (1 if data == "Shared" else (n - 1) / n)
            times = [f"{each:.2f}" for each in (separate, ours, floor)]
            rows.append([n, bs, data, *times, f"{separate / ours:.1f}×", f"{separate / floor:.1f}×"])
    header = ["Members", "Batch", "Data", "Separate Learners, s", "Ensemble, s", "Products alone, s"]
    print_table([*header, "Speed-up", "At the floor"], rows)


def bench_stopped(args):
    dls, n = adult(256, args.device), (args.members or [32])[0]

    def with_running(size, count):
        learn = ensemble_learner(dls, partial(tabular_learner, dls), size)

        def stop(callback):
            callback.ensemble.trackers.stopped = tuple(range(count, size))

        stopper = Callback(before_fit=stop)
        stopper.whole_ensemble = True
        return epoch_of(learn.add_cb(stopper))

    sizes = [(n, n), (n, n // 2), (n // 2, n // 2), (n, n // 8), (n // 8, n // 8)]
    seconds = interleaved_medians({each: with_running(*each) for each in sizes}, args.rounds, device=args.device)
    print_table(["Members", "Still running", "Epoch, s"], [[*each, f"{seconds[each]:.2f}"] for each in sizes])


def bench_heads(args):
    bs, n = 64, (args.members or [8])[0]
    images = TensorDataset(torch.randn(2 * bs, 3, 224, 224), torch.randint(10, (2 * bs,)))
    dls = DataLoaders(*(TfmdDL(each, bs=bs, num_workers=0) for each in (images, [])), device=args.device)
    body = resnet18()  # Pretrained weights would take the same time.

    def one():
        options = {"n_out": 10, "loss_func": CrossEntropyLossFlat(), "normalize": False, "train_bn": False}
        return vision_learner(dls, lambda **_: copy.deepcopy(body), **options)

    builders = {"One Learner": one, f"{n} heads": partial(ensemble_learner, dls, one, n)}
    peaks = {
        name: peak_memory(lambda build=build: epoch_of(build())(), args.device) for name, build in builders.items()
    }
    contenders = {name: epoch_of(build()) for name, build in builders.items()}
    seconds = interleaved_medians(contenders, args.rounds, device=args.device)
    rows = [[name, milliseconds(seconds[name], len(dls.train)), f"{peaks[name] / 2**20:.0f}"] for name in builders]
    ratios = [f"{last / first:.2f}×" for first, last in (seconds.values(), peaks.values())]
    print_table(["Frozen ResNet-18", "Step, ms", "Peak of building and fitting, MiB"], [*rows, ["Ratio", *ratios]])


def bench_mlp(args):
    steps, rows = 50, []
    dls, sequential = regression(steps, args.device), partial(mlp, 16, 32, 32, 1)
    for n in args.members or (32, 256):
        separate, factor = separate_learners(lambda _: Learner(dls, sequential(), MSELossFlat()), n, args)
        contenders = {
            "separate": separate,
            "vmap": epoch_of(Learner(dls, PlainVmap([sequential() for _ in range(n)]), loss_func=vmap_loss)),
            "`nn.Sequential`": epoch_of(ensemble_learner(dls, sequential, n, loss_func=MSELossFlat())),
            "own class": epoch_of(ensemble_learner(dls, OwnMLP, n, loss_func=MSELossFlat())),
        }
        seconds = interleaved_medians(contenders, args.rounds, device=args.device)
        seconds["separate"] *= factor
        for name in list(contenders)[2:]:
            times = [milliseconds(seconds[each], steps) for each in ("separate", "vmap", name)]
            rows.append([n, name, *times, *(f"{seconds[each] / seconds[name]:.2f}×" for each in ("separate", "vmap"))])
    header = ["Members", "Model", "Separate Learners, ms", "Plain vmap, ms", "Ensemble, ms"]
    print_table([*header, "Against Learners", "Against vmap"], rows)


def bench_shuffle(args):
    steps, rows = 50, []
    dls = regression(steps, args.device)
    for n in args.members or (32, 256):
        build = partial(ensemble_learner, dls, partial(mlp, 16, 32, 32, 1), n, loss_func=MSELossFlat())
        contenders = {data: epoch_of(build(data=data)) for data in ("shared", "shuffle")}
        seconds = interleaved_medians(contenders, args.rounds, device=args.device)
        times = [milliseconds(each, steps) for each in seconds.values()]
        rows.append([n, *times, f"{seconds['shuffle'] / seconds['shared']:.2f}×"])
    print_table(["Members", "Shared batch, ms", "A shuffle for each, ms", "Cost"], rows)


def bench_scaling(args):
    steps, sizes = 50, args.members or (200, 800, 3200)
    build = partial(ensemble_learner, regression(steps, args.device), partial(mlp, 16, 32, 32, 1), data="shuffle")
    learners = {n: build(n, loss_func=MSELossFlat()) for n in sizes}
    seconds = interleaved_medians({n: epoch_of(each) for n, each in learners.items()}, args.rounds, device=args.device)
    rows = [
        [n, each.model.backend.split(":")[0], milliseconds(seconds[n], steps), f"{1e6 * seconds[n] / steps / n:.1f}"]
        for n, each in learners.items()
    ]
    print_table(["Members", "Backend", "Step, ms", "For each member, µs"], rows)


def bench_models(args):
    rows, opt_func = [], SGD if args.sgd else Adam
    for name, (modelfn, inputs) in (LARGE if args.large else SMALL | LARGE).items():
        if args.only not in name:
            continue
        n, steps = 32 if name in SMALL else 8, 10 if args.device == "cpu" else 5
        n = args.members[0] if args.members else n
        dls = loaders([*inputs(steps * BATCH), torch.randint(4, (steps * BATCH,))], args.device)
        learn = ensemble_learner(
            dls, modelfn, n, loss_func=CrossEntropyLossFlat(), backend=args.backend, opt_func=opt_func
        )
        loop = Learner(dls, Loop(modelfn() for _ in range(n)), loss_func=loop_loss, opt_func=opt_func)
        seconds = interleaved_medians(
            {"loop": epoch_of(loop), "ours": epoch_of(learn)}, args.rounds, device=args.device
        )
        times = [milliseconds(each, steps) for each in seconds.values()]
        rows.append([name, n, learn.model.backend.split(":")[0], *times, f"{seconds['loop'] / seconds['ours']:.2f}×"])
    print_table(["Model", "Members", "Backend", "Loop, ms", "Ensemble, ms", "Speed-up"], rows)


def bench_memory(args):
    dls, rows = regression(3, args.device), []

    def build_and_train(n):
        epoch_of(ensemble_learner(dls, partial(mlp, 16, 32, 32, 1), n, loss_func=MSELossFlat()))()

    for n in args.members or (32, 128, 512):
        peak = peak_memory(partial(build_and_train, n), args.device)
        rows.append([n, f"{peak / 2**20:.2f}", f"{peak / n / 2**10:.1f}"])
    print_table(["Members", "Peak, MiB", "For each member, KiB"], rows)


if __name__ == "__main__":
    parts = {
        "tabular": bench_tabular,
        "stopped": bench_stopped,
        "heads": bench_heads,
        "mlp": bench_mlp,
        "shuffle": bench_shuffle,
        "scaling": bench_scaling,
        "models": bench_models,
        "memory": bench_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, help="by default 7 on the CPU and 3 on a GPU")
    parser.add_argument("--members", type=int, nargs="+", help="ensemble sizes, in place of the part's own")
    parser.add_argument("--learners", type=int, help="how many separate Learners to time; by default all on the CPU")
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 256, 1024], help="in tabular, the batch sizes")
    parser.add_argument("--only", default="", help="in models, only those whose name contains this")
    parser.add_argument("--backend", default="auto", help="in tabular and models, the ensemble's backend")
    parser.add_argument("--sgd", action="store_true", help="in models, plain SGD in place of Adam")
    parser.add_argument("--large", action="store_true", help="in models, only the large ones")
    arguments = parser.parse_args()
    if not set(arguments.part) <= parts.keys():
        parser.error(f"a part is one of {', '.join(parts)}")
    arguments.rounds = arguments.rounds or (7 if arguments.device == "cpu" else 3)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware(arguments.device), end="\n\n")
    for part in arguments.part or parts:
        parts[part](arguments)
