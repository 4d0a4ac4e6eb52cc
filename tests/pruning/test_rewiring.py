from copy import deepcopy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelBackwardException, CancelStepException
from fastai.callback.training import GradientAccumulation
from fastai.optimizer import SGD
from fastai.torch_core import params
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models import SwinTransformer

from fastsparana.core.memory import peak_memory
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.rewiring import RigLCallback, SETCallback
from fastsparana.pruning.scores import weight_scores
from fastsparana.sparse.convert import sparsify, to_dense
from fastsparana.sparse.layers import SparseLayer, SparseLinear
from tests.pruning.cases import OPTIMIZERS, convnet, data, learner, mlp, pattern, weights


def sparse_layers(model):
    return [each for each in model.modules() if isinstance(each, SparseLayer)]


def patterns(model):
    return [pattern(each) for each in sparse_layers(model)]


class Twice(nn.Module):
    """Calls one layer twice with gradients and once without, on sequences, with in-place activations."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(12, 12), nn.Linear(12, 3)

    def forward(self, x):
        with torch.no_grad():
            offset = self.cell(x)
        return self.head(self.cell(self.cell(x + offset).tanh_()).tanh_()).mean(1)


class Attention(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.TransformerEncoderLayer(12, 2, 16, 0, "gelu", batch_first=True), nn.Flatten(), nn.Linear(48, 3)
        )


def swin():
    return SwinTransformer([2, 2], 8, [2], [2], [2, 2], stochastic_depth_prob=0, num_classes=3)


def windows():
    first = nn.Conv2d(3, 8, 3, stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    second = nn.Conv2d(8, 6, 2, padding="same", padding_mode="reflect")
    return nn.Sequential(first, nn.Tanh(), second, nn.Flatten(), nn.Linear(90, 3))


class Checkpointed(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


SHAPES = {mlp: (12,), convnet: (12,), Checkpointed: (12,), Twice: (4, 12), Attention: (4, 12)}


@pytest.mark.parametrize(("build", "shape"), [*SHAPES.items(), (windows, (3, 5, 5)), (swin, (3, 8, 8))])
@pytest.mark.parametrize("bs", [32, 8])
def test_rigl_drops_the_smallest_and_grows_by_the_dense_gradient(build, shape, bs):
    model = sparsify(build().double(), 0.7, "uniform")
    x, y = data(64, shape)
    before, dense = patterns(model), to_dense(deepcopy(model))
    for part, labels in zip(x[:32].split(bs), y[:32].split(bs), strict=True):
        F.cross_entropy(dense(part.double()), labels).backward()
    learn = learner(model, bs, (x, y), opt_func=SGD, cbs=[GradientAccumulation(32)])
    learn.fit(1, 0.0, cbs=RigLCallback(0.25, every=1, end=0.5, anneal=False))
    oracles = [each for each in dense.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer, oracle, old in zip(sparse_layers(model), oracles, before, strict=True):
        count, expected = round(0.25 * layer.nnz), old.flatten().clone()
        expected[oracle.weight.abs().masked_fill(~old, torch.inf).flatten().topk(count, largest=False).indices] = False
        expected[oracle.weight.grad.abs().masked_fill(old, -1).flatten().topk(count).indices] = True
        assert torch.equal(pattern(layer).flatten(), expected)
        assert torch.equal(layer.weight.detach().clone(), oracle.weight * pattern(layer))


class DenseView(Callback):
    """A layer's pattern, values and moments in the dense shape, after each step and before the next batch."""

    def before_fit(self):
        self.views = []

    def view(self):
        layer, inner = self.model[2], vars(self.opt).get("opt", self.opt)
        moments = [each for each in inner.state[layer.values].values() if getattr(each, "ndim", 0)]
        mask = pattern(layer)
        self.views.append(
            [mask, *(torch.zeros(16, 20).masked_scatter(mask, each.detach()) for each in (layer.values, *moments))]
        )

    def before_batch(self):
        if self.training and self.train_iter:
            self.view()

    after_step = view


@pytest.mark.parametrize("name", ["sgd", "adam", "ranger", "torch_adamw"])
@pytest.mark.parametrize("kind", [RigLCallback, SETCallback])
def test_survivors_keep_their_state_and_new_weights_start_clean(kind, name):
    view = DenseView()
    learn = learner(sparsify(mlp(), 0.8, "uniform"), opt_func=OPTIMIZERS[name], cbs=[view, kind(every=3, anneal=True)])
    values = learn.model[2].values
    learn.fit(2, 1e-2)
    replaced = []
    for (old, *before), (new, *after) in zip(view.views[::2], view.views[1::2], strict=False):
        assert len(before) > 1
        assert new.sum() == 64
        assert all(torch.equal(b, a * new) for a, b in zip(before, after, strict=True))
        replaced.append(int((new & ~old).sum()))
    assert replaced == [0, 0, 18, 0, 0, 12, 0, 0, 5, 0, 0, 0, 0, 0, 0]
    assert learn.model[2].values is values


def test_set_rewires_between_epochs_and_never_after_the_last():
    view = DenseView()
    learner(sparsify(mlp(), 0.8, "uniform"), cbs=[view]).fit(3, cbs=SETCallback(end=1))
    masks = [each[0] for each in view.views[::2]]
    assert [(i, int((b & ~a).sum())) for i, (a, b) in enumerate(pairwise(masks)) if not a.equal(b)] == [
        (8, 19),
        (16, 19),
    ]


@pytest.mark.parametrize("kind", [RigLCallback, SETCallback])
def test_accumulation_counts_real_steps(kind):
    results = []
    for bs in (32, 8):
        learn = learner(sparsify(mlp(0).double(), 0.8), bs, cbs=[GradientAccumulation(32)])
        learn.fit(4, 1e-2, cbs=kind(every=3, anneal=False))
        results.append(weights(learn.model))
    assert_close(*results)


class SkipFirstStep(Callback):
    def before_step(self):
        if self.train_iter == 0:
            raise CancelStepException


def test_the_gradient_of_a_skipped_step_is_forgotten():
    x, y = data(48)
    results = []
    for xy, cbs in (((x, y), [SkipFirstStep()]), ((x[16:], y[16:]), [])):
        learn = learner(sparsify(mlp(0), 0.8), xy=xy, cbs=cbs)
        learn.fit(1, cbs=RigLCallback(every=1, end=0.5, anneal=False))
        results.append(weights(learn.model))
    assert_close(*results)


def test_the_gradient_of_a_side_pass_does_not_steer_growth():
    scoring = Callback(after_step=lambda cb: weight_scores(cb.learn, "gradient", dl=[(torch.randn(9, 12), data(9)[1])]))
    learners = [learner(sparsify(mlp(0), 0.8), cbs=cbs) for cbs in ([], [scoring])]
    for learn in learners:
        learn.fit(1, cbs=RigLCallback(every=2))
    assert_close(*(weights(learn.model) for learn in learners))


def test_rigl_in_a_compiled_model():
    models = [sparsify(mlp(0), 0.8), torch.compile(sparsify(mlp(0), 0.8), backend="aot_eager")]
    for model in models:
        learner(model).fit(1, cbs=RigLCallback(every=2))
    assert_close(*map(weights, models))


def test_rigl_grows_the_same_weights_under_hooks_that_copy_saved_tensors():
    plain, hooked = (learner(sparsify(mlp(0), 0.8)) for _ in range(2))
    before = patterns(hooked.model)
    plain.fit(1, cbs=RigLCallback(every=2))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        hooked.fit(1, cbs=RigLCallback(every=2))
    assert_close(weights(hooked.model), weights(plain.model))
    assert not torch.equal(patterns(hooked.model)[0], before[0])


def test_rigl_warns_if_it_sees_no_gradient():
    model = sparsify(mlp(), 0.8)
    with pytest.warns(match="grows nothing"):
        learner(model).fit(1, cbs=[RigLCallback(every=2), Callback(before_backward=skip_the_backward_pass)])


def skip_the_backward_pass(_):
    raise CancelBackwardException


@pytest.mark.parametrize("kind", [RigLCallback, SETCallback])
def test_frozen_layers_keep_their_pattern(kind):
    learn = learner(sparsify(mlp(), 0.8, "uniform"), splitter=lambda model: [params(model[0]), params(model[2:])])
    learn.freeze()
    before = patterns(learn.model)
    learn.fit(1, cbs=kind(every=2))
    assert [a.equal(b) for a, b in zip(before, patterns(learn.model), strict=True)] == [True, False, False]
    assert not learn.model[0].values.requires_grad


@pytest.mark.parametrize("kind", [RigLCallback, SETCallback])
@pytest.mark.parametrize("sparsity", [0, 0.02, 1])
def test_full_and_empty_layers_keep_their_count(kind, sparsity):
    model = nn.Sequential(SparseLinear(12, 20, sparsity), nn.Linear(20, 3))
    learner(model).fit(1, cbs=kind(every=2))
    assert pattern(model[0]).sum() == model[0].nnz == round(240 * (1 - sparsity))


def test_growth_never_holds_the_dense_gradient():
    model = nn.Sequential(nn.Linear(12, 3000), SparseLinear(3000, 3000, 0.998), nn.Linear(3000, 3))
    learn, before = learner(model, 4, data(8)), model[1].col_indices.clone()
    assert peak_memory(lambda: learn.fit(1, cbs=RigLCallback(every=1))) < 0.6 * 3000 * 3000 * 4
    assert not torch.equal(model[1].col_indices, before)


def test_pruning_and_rigl_together_thin_a_sparse_model():
    learn = learner(sparsify(mlp(), 0.5, "uniform"))
    before = patterns(learn.model)
    learn.fit(3, 0.05, cbs=[PruneCallback(0.75, scope="layer"), RigLCallback(every=2)])
    assert [each.nnz for each in sparse_layers(learn.model)] == [60, 80, 12]
    assert (patterns(learn.model)[0] & ~before[0]).any()


@pytest.mark.parametrize("kind", [RigLCallback, SETCallback])
def test_a_short_fit_has_four_rounds_by_default(kind):
    view = DenseView()
    learner(sparsify(mlp(), 0.8, "uniform"), bs=4, cbs=[view]).fit(1, cbs=kind(anneal=False))
    masks = [each[0] for each in view.views[::2]]
    assert [i for i, (a, b) in enumerate(pairwise(masks)) if not a.equal(b)] == [5, 10, 15, 20]


@pytest.mark.parametrize("kind", [RigLCallback, SETCallback])
def test_errors_and_warnings(kind):
    learn = learner(mlp(0))
    with pytest.raises(ValueError, match=r"Nothing to rewire.*sparsify"):
        learn.fit(1, cbs=kind())
    assert_close(weights(learn.model), weights(mlp(0)), rtol=0, atol=0)
    with pytest.warns(UserWarning, match="never rewired"):
        sparsify(learn).fit(1, cbs=kind(every=100))
    for options in ({"fraction": 30}, {"every": 0}, {"every": "step"}, {"end": 10}):
        with pytest.raises(ValueError, match=next(iter(options))):
            kind(**options)
