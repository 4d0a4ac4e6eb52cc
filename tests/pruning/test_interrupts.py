"""A Ctrl-C at any line of an edit leaves the model and the optimizer as they were before it, or as after it."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn

import fastsparana.all as fs
from fastsparana.core.optimizer_state import optimized_parameters, parameter_state
from tests.pruning.cases import OPTIMIZERS, data, learner, state
from tests.tracing import is_interrupted


def interrupted(action, at, is_watched=lambda: True):
    """Run `action` with a Ctrl-C at the `at`-th line of the package, and return the lines that it came to."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("fastsparana") or frame.f_code.co_name == "__del__":
            return None
        if event == "line" and is_watched():
            lines.append((frame.f_code, frame.f_lineno))
            if len(lines) - 1 == at:
                raise KeyboardInterrupt
        return trace

    is_interrupted(action, trace)
    return lines


def everything(learn):
    """What an edit may change, in a form that `==` compares."""
    assert list(map(id, optimized_parameters(learn.opt))) == list(map(id, learn.model.parameters()))
    moments = [value for p in learn.model.parameters() for value in parameter_state(learn.opt, p).values()]
    slow = [each for group in vars(learn.opt).get("slow_weights") or () for each in group]
    tensors = [*learn.model.parameters(), *learn.model.buffers(), *filter(torch.is_tensor, moments), *slow]
    return str(learn.model), list(learn.model.state_dict()), [each.tolist() for each in tensors]


def trained(prepare):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 3))
    learn = learner(prepare(model), xy=data(16), opt_func=OPTIMIZERS["ranger"])
    learn.fit(1)
    return learn


def pruned(model):
    return fs.prune(model, 0.9, scope="layer")


def sparse(model):
    return fs.sparsify(model, 0.5, "uniform")


def doubled(model):
    return {key: 2 * each if each.is_floating_point() else each for key, each in state(model).items()}


def check_every_stretch(build, action, count):
    """Interrupt at `count` lines, spread over the first runs of the lines from the start of the `Edit` on."""
    learn = build()
    before = everything(learn)
    lines = interrupted(partial(action, learn), -1)
    after = everything(learn)
    start = next(i for i, (code, _) in enumerate(lines) if code.co_qualname == "Edit.__enter__")
    places = sorted({line: i for i, line in reversed(list(enumerate(lines))) if i >= start}.values())
    outcomes = set()
    for at in [*places[:: max(len(places) // count, 1)], len(lines) - 1]:
        learn = build()
        interrupted(partial(action, learn), at)
        outcomes.add([before, after].index(everything(learn)))
    assert 0 in outcomes and before != after


EDITS = {
    "prune": (deepcopy, lambda learn: fs.prune(learn, 0.5, rewind_to=doubled(learn.model))),
    "prune sparse": (sparse, lambda learn: fs.prune(learn, 0.8)),
    "sparsify": (deepcopy, sparse),
    "to_sparse": (pruned, lambda learn: fs.to_sparse(learn, min_sparsity=0.7)),
    "to_dense": (sparse, partial(fs.to_dense, keep_pruned=True)),
    "release": (pruned, fs.release_zeros),
    "neurons": (pruned, fs.remove_dead_neurons),
    "patch": (sparse, lambda learn: fs.WeightPatch(learn, doubled(learn.model)).apply(learn)),
    "load masked": (
        lambda _: pruned(nn.Linear(12, 3, bias=False)),
        lambda learn: learn.model.load_state_dict(fs.prune(nn.Linear(12, 3, bias=False), 0.5).state_dict()),
    ),
    "load": (sparse, lambda learn: learn.model[0].load_state_dict(fs.SparseLinear(12, 6).state_dict())),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_all_or_nothing(name):
    prepare, edit = EDITS[name]
    original = trained(prepare)

    def build():
        learn = learner(deepcopy(original.model), opt_func=original.opt_func)
        learn.create_opt()
        learn.opt.load_state_dict(deepcopy(original.opt.state_dict()))
        torch.manual_seed(0)
        return learn

    check_every_stretch(build, edit, 25)


@pytest.mark.parametrize("kind", [partial(fs.RigLCallback, every=1), partial(fs.PruneCallback, 0.8, end=0.1)])
@pytest.mark.filterwarnings("ignore:The fit stopped")
def test_a_round_is_all_or_nothing(kind):
    def run(at):
        learn, seen = trained(sparse), []
        learn.dls.loaders[0] = learn.dls.loaders[0] * 2
        watch = Callback(
            before_batch=lambda _: seen and seen.append(everything(learn)),
            after_batch=lambda _: seen.append(everything(learn)),
        )
        lines = interrupted(lambda: learn.fit(1, cbs=[kind(), watch]), at, lambda: len(seen) == 1)
        return learn, seen, lines

    _, (before, after, *_), lines = run(-1)
    places = sorted({line: i for i, line in enumerate(lines) if "surgery" in line[0].co_filename}.values())
    assert len(places) > 10 and before != after
    for at in places:
        assert everything(run(at)[0]) == before


def test_the_curve_gives_the_weights_back():
    learn = trained(deepcopy)
    before, curve = everything(learn), partial(fs.sparsity_curve, learn, "magnitude", [0.5])
    lines = interrupted(curve, -1)
    places = {line: i for i, line in enumerate(lines) if line[0].co_name in ("zero_outside", "undo", "sparsity_curve")}
    for at in places.values():
        interrupted(curve, at)
        assert everything(learn) == before
