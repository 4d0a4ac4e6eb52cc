"""Wanda and SparseGPT against plain oracles, on every kind of layer and of model."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastsparana.all import PruneCallback, SparseLinear, layer_table, model_sparsity, prune, to_sparse, weight_scores
from fastsparana.pruning.calibration import oneshot, sparsegpt
from fastsparana.pruning.calibration.grams import Grams
from fastsparana.pruning.ranking import highest
from fastsparana.sparse.layer_weights import all_layers
from tests.pruning.cases import assert_same_state, convnet, data, ensemble, learner, mlp, state, weights
from tests.pruning.test_kinds import KINDS, Around, share_of_zeros

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:LSTM with projections")
both = pytest.mark.parametrize("method", ["wanda", "sparsegpt"])


def related(*shape):
    """Inputs whose features are correlated and differ in scale."""
    return torch.randn(*shape) @ (torch.randn(shape[-1], shape[-1]) * torch.rand(shape[-1], 1) ** 2)


def error(model, dense, x):
    with torch.no_grad():
        return float((model.eval()(x) - dense.eval()(x)).square().sum())


def gpt2(n_layer=4):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": n_layer, "n_head": 2, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.3)).eval()


def plain_wanda(model, stages, run):
    """Each stage's layers lose half of each row, by their inputs in the model as it then is."""
    for stage in stages:
        seen = {each: [] for each in stage}
        hooks = [each.register_forward_pre_hook(lambda m, x, seen=seen: seen[m].append(x[0])) for each in stage]
        with torch.no_grad():
            run(model)
        for hook, layer in zip(hooks, stage, strict=True):
            hook.remove()
            weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
            norms = torch.cat([x.flatten(0, -2) for x in seen[layer]]).norm(dim=0)
            weight.scatter_(1, (weight.abs() * norms).argsort(1)[:, : weight.shape[1] // 2], 0)
    return model


def matrices(block):
    return [each for each in block.modules() if getattr(each, "weight", torch.ones(1)).ndim == 2]


def test_wanda_calibrates_each_block_on_the_pruned_ones_and_runs_it_twice():
    model, batches, calls = gpt2(), list(torch.randint(50, (3, 2, 8))), []
    expected = deepcopy(model)
    plain_wanda(expected, map(matrices, expected.transformer.h), lambda m: [m(each) for each in batches])
    first = model.transformer.h[0].ln_1
    first.forward = lambda x: calls.append(1) or nn.LayerNorm.forward(first, x)
    prune(model, 0.5, "wanda", dl=iter(batches), layers="transformer.h")
    assert_same_state(model, state(expected))
    assert len(calls) == 1 + 2 * len(batches)


class Skips(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.blocks, self.join = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(5)), join

    def forward(self, x):
        outputs = [x]
        for block in self.blocks:
            outputs.append(block(self.join(outputs)))
        return outputs[-1]


JOINS = {
    "chain": lambda outputs: outputs[-1],
    "in place": lambda outputs: outputs[-1].mul_(2) if len(outputs) > 1 else outputs[0],
    "dense": sum,
    "through a number": lambda outputs: outputs[-1] + outputs[len(outputs) // 3].sum().item() / 20,
    "through integers": lambda outputs: outputs[-1] + (outputs[len(outputs) // 3] > 0),
}


@pytest.mark.parametrize("join", JOINS)
def test_blocks_may_be_joined_in_any_way(join):
    model, batches = Skips(JOINS[join]), list(related(2, 16, 8))
    expected = deepcopy(model)
    plain_wanda(expected, map(matrices, expected.blocks), lambda m: [m(each) for each in batches])
    assert_same_state(prune(model, 0.5, "wanda", dl=batches), state(expected))


@both
def test_padding_does_not_count(method):
    model, tokens = gpt2(2).double(), torch.randint(50, (6, 12))
    mask = (torch.arange(12) < 9).expand(6, -1).long()
    expected = prune(deepcopy(model), 0.5, method, dl=[(tokens[:, :9],)], layers="transformer.h")
    prune(model, 0.5, method, dl={"input_ids": tokens, "attention_mask": mask}, layers="transformer.h")
    assert_close(state(model), state(expected))


def test_the_sweep_is_the_papers(monkeypatch):
    monkeypatch.setattr(sparsegpt, "_REFITS", 0)
    layer, x = nn.Linear(136, 5).double(), related(300, 136).double()
    weight, hessian = layer.weight.detach().clone(), x.T @ x
    hessian += 0.01 * hessian.diag().mean() * torch.eye(136)
    upper, dropped = torch.linalg.cholesky(hessian.inverse(), upper=True), torch.zeros(5, 136, dtype=torch.bool)
    for j in range(136):
        if j % 4 == 0:
            dropped.scatter_(1, j + (weight[:, j : j + 4] / upper.diag()[j : j + 4]).abs().argsort(1)[:, :2], True)
        weight -= torch.outer(weight[:, j] * dropped[:, j] / upper[j, j], upper[j])
    assert_close(prune(layer, 0.5, "sparsegpt", dl=[x], pattern=(2, 4)).weight, weight)


@pytest.mark.parametrize("sparsity", [0.5, 0.8])
def test_sparsegpt_beats_wanda_and_tends_to_least_squares(sparsity, monkeypatch):
    dense, x = nn.Linear(40, 10, bias=False).double(), related(400, 40).double()
    models = [prune(deepcopy(dense), sparsity, method, dl=[x]) for method in ("sparsegpt", "wanda")]
    assert error(models[0], dense, x) < 0.5 * error(models[1], dense, x)
    monkeypatch.setattr(sparsegpt, "_REFITS", 40)
    hessian = x.T @ x + 0.01 * x.square().sum(0).mean() * torch.eye(40)
    for row, original in zip(prune(deepcopy(dense), sparsity, "sparsegpt", dl=[x]).weight, dense.weight, strict=True):
        kept = row != 0
        assert_close(row[kept], torch.linalg.solve(hessian[kept][:, kept], hessian[kept] @ original))
    assert [model_sparsity(each) for each in models] == [pytest.approx(sparsity)] * 2


WINDOWS = {
    "strided": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), (3, 4, 7, 6)),
    "dilated": (lambda: nn.Conv1d(4, 4, 3, padding="same", dilation=2, padding_mode="reflect", groups=4), (3, 4, 9)),
    "volume": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 3, 4, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 3, 3)),
    "last": (lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), (2, 3, 4, 4)),
    "wide": (lambda: nn.Linear(300, 2), (5, 4, 300)),
}


@pytest.mark.parametrize("kind", WINDOWS)
def test_a_gram_matrix_gives_the_squared_output(kind):
    module, x = WINDOWS[kind][0]().double(), torch.randn(WINDOWS[kind][1]).double()
    module.bias, (layer,) = None, all_layers(module)
    grams = Grams(module, [layer], True, lambda rows: rows)
    with torch.no_grad(), grams.recording():
        output = module(x)
    squares, gram = grams.squares(layer), grams.take_matrices(layer)
    rows = layer.entries().view(len(gram), -1, gram.shape[1])
    assert_close(((rows @ gram) * rows).sum(), output.square().sum())
    assert_close(squares.view_as(rows), gram.diagonal(dim1=1, dim2=2)[:, None].expand_as(rows))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_is_pruned_and_corrected(kind):
    dense, x = Around(KINDS[kind]()), torch.randn(64, 4, 1) + 0.3 * torch.randn(64, 4, 4)
    error(dense, dense, x)
    models = [prune(deepcopy(dense), 0.5, method, dl=[x], scope="layer") for method in ("sparsegpt", "wanda")]
    assert error(models[0], dense, x) < error(models[1], dense, x)
    learner(models[0], xy=data(32, (4, 4))).fit(1, 0.1)
    assert share_of_zeros(models[0]) == share_of_zeros(models[1]) == 0.5


@both
def test_a_tied_embedding_keeps_the_rows_in_use(method):
    embedding, head = nn.Embedding(10, 8), nn.Linear(8, 10)
    head.weight, model = embedding.weight, nn.Sequential(embedding, head)
    before = embedding.weight.detach().clone()
    prune(model, 0.5, method, dl=[torch.arange(3).repeat(50)], layers="0", scope="layer")
    assert_close(embedding.weight, before * (embedding.weight != 0))
    assert embedding.weight.count_nonzero() == 40
    alone = prune(nn.Embedding(10, 8), 0.7, method, dl=[torch.arange(3)], scope="layer")
    assert alone.weight[:3].all() and not alone.weight[3:].any()


@both
def test_members_and_sparse_layers_are_pruned_as_plain_ones(method):
    learn = ensemble(lambda: mlp().double())
    members = [mlp().double() for _ in range(2)]
    for i, member in enumerate(members):
        member.load_state_dict({key: each[i] for key, each in learn.model.stacked.state_dict().items()})
    for each in (learn, *members):
        prune(each, 0.25, scope="layer")
    to_sparse(members[1], min_sparsity=0)
    prune(learn, 0.75, method)
    for i, member in enumerate(members):
        prune(member, 0.75, method, dl=learn.dls.train)
        assert_close(weights(member), [each[i] for each in weights(learn.model.stacked)])
    assert isinstance(members[1][0], SparseLinear)


@both
def test_a_small_head_is_spared_and_the_total_holds(method):
    model = nn.Sequential(nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 10), nn.Linear(10, 2))
    prune(model, 0.9, method, dl=[related(64, 100)])
    assert model[3].weight.all() and model_sparsity(model) == pytest.approx(0.9, abs=0.005)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_singular_data_and_idle_layers(method, dtype):
    model = Skips(JOINS["chain"])
    model.spare = nn.Linear(8, 8)
    largest = model.to(dtype).spare.weight.abs().argmax()
    with pytest.warns(UserWarning, match="by magnitude: 'spare' .*never reaches"):
        prune(model, 0.75, method, dl=[F.pad(torch.ones(1, 3, dtype=dtype), (0, 5))], scope="layer")
    assert all(each.isfinite().all() and each.count_nonzero() == 16 for each in weights(model))
    assert model.spare.weight.flatten()[largest] != 0


@both
def test_a_failure_leaves_the_model_as_it_was(method, monkeypatch):
    model, x = to_sparse(prune(mlp(), [0.8, 0, 0]), min_sparsity=0.7, report=False), data()[0]
    before, prune_layers = state(model), oneshot.prune_layers
    with pytest.raises(ValueError, match=r"layer '0' inputs that are NaN"):
        prune(model, 0.9, method, dl=[x, x * torch.nan])

    def interrupted(edit, kept):
        prune_layers(edit, kept)
        if next(iter(kept)).name == "4":
            raise KeyboardInterrupt

    monkeypatch.setattr(oneshot, "prune_layers", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prune(model, 0.9, method, dl=[x])
    assert_same_state(model, before)


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "callback", "sparse"])
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 3), (2, 8)])
def test_patterns(method, n, m):
    learn = learner(convnet())
    if method == "callback":
        learn.fit(2, cbs=PruneCallback(1 - n / m, pattern=(n, m)))
    elif method == "sparse":
        prune(to_sparse(learn, min_sparsity=0), round(1 - n / m, 2), pattern=(n, m))
    else:
        prune(learn, round(1 - n / m, 2), method, pattern=(n, m))
    for weight in weights(learn.model):
        for group in weight.flatten(1).split(m, 1):
            assert (group.count_nonzero(1) == -(-n * group.shape[1] // m)).all()


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "callback"])
@pytest.mark.parametrize(("sparsity", "flops"), [(0.7, 0.2), (0, 0.4), (0.7, 0.07), (0.7, 1)])
def test_a_budget_in_arithmetic(method, sparsity, flops):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.AvgPool2d(5), nn.Conv2d(16, 32, 2), nn.Flatten(), nn.Linear(32, 3))
    learn = learner(model, xy=data(64, (3, 12, 12)))
    if method == "callback":
        learn.fit(2, cbs=PruneCallback(sparsity, flops=flops))
    else:
        prune(learn, sparsity, method, flops=flops, dl=iter(learn.dls.train))
    table = layer_table(learn)
    kept = table.useful_flops["total"] / table.flops["total"]
    assert table.weights.all() and table.sparsity["total"] > sparsity - 0.01 and kept <= flops
    step = 1 / 27 if method == "wanda" else 0  # All neurons of the first layer gain or lose an input together.
    assert table.sparsity["total"] < sparsity + 0.01 if flops == 1 else kept > 0.85 * flops - step


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: prune(m, 0.5, "wanda"), "needs data"),
        (lambda m: prune(m, 0.5, "wanda", dl=[]), "no batches"),
        (lambda m: prune(m, 0.5, "sparsegpt", dl=[data()], scope="global"), "cannot be 'global'"),
        (lambda m: prune(m, 0.7, pattern=(2, 4)), "sparsity 0.5, not 0.7"),
        (lambda m: prune(m, 0.5, pattern=(4, 2)), "keeps n weights in each m"),
        (lambda m: prune(m, 0.5, pattern=(2, 4), flops=0.5), "leave out flops"),
        (lambda m: prune(m, 0.5, flops=2), "fraction of the multiply-adds"),
        (lambda m: prune(m, 0.5, flops=0.5), "needs data"),
        (lambda m: weight_scores(m, "wanda"), "call prune"),
        (lambda m: PruneCallback(0.5, "sparsegpt"), "call prune"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(mlp())


@pytest.mark.parametrize("count", [1, 300, 25_000, 49_999])
def test_the_highest_scores_are_those_of_a_stable_sort(count):
    noise, places = torch.rand(50_000), torch.arange(50_000)
    for scores in (noise, (noise * 3).floor(), noise + (places % 13 == 0), noise.where(noise > 0.8, -torch.inf)):
        expected = scores.argsort(descending=True, stable=True)[:count].sort().values
        assert torch.equal(highest(scores, count).nonzero()[:, 0], expected)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    prune(mlp(), 0.5, "wanda", dl=[data()[0]])
    assert bool(capsys.readouterr().out) == is_terminal
