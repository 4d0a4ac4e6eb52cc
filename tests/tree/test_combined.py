"""Trees with the other plug-ins."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.training import GradientClip
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy
from torch import nn

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.dropout import BackdropCallback, DropConnectCallback, DropoutCallback
from fastsparana.ensemble.averaging import AvgWeightsCallback
from fastsparana.ensemble.learner import ensemble_learner
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.rewiring import RigLCallback, SETCallback
from fastsparana.sparse.convert import sparsify, to_dense, to_sparse
from fastsparana.sparse.layers import SparseLinear
from fastsparana.tree.learner import tree_learner_args, tree_model
from fastsparana.tree.metrics import node_accuracy, root_accuracy
from fastsparana.tree.optimizer import Adagrad
from tests.tree.support import assert_same_weights, quiet, recursive_logits, small_dls, small_learner

CELLS = ["rnn", "rntn", "lstm", "child_sum"]


def assert_matches_recursion(learn, oracle):
    x, _ = learn.dls.valid.one_batch()
    torch.testing.assert_close(learn.model.eval()(x), recursive_logits(oracle, learn.dls.word_vocab, x.trees))


@pytest.mark.parametrize("cell", CELLS)
def test_sparse_layers_in_a_cell_have_the_masked_gradient(cell):
    learn = small_learner(cell)
    sparsify(learn, 0.6, "uniform")
    oracle, (x, y) = to_dense(copy.deepcopy(learn.model)), learn.dls.one_batch()
    assert_matches_recursion(learn, oracle)
    learn.loss_func(learn.model(x), y).backward()
    learn.loss_func(recursive_logits(oracle, learn.dls.word_vocab, x.trees), y).backward()
    layers = {name: each for name, each in learn.model.named_modules() if isinstance(each, SparseLinear)}
    assert len(layers) > 2
    for name, layer in layers.items():
        dense = oracle.get_submodule(name).weight
        torch.testing.assert_close(layer.values.grad, dense.grad[dense != 0])
    torch.testing.assert_close(learn.model.embedding.weight.grad, oracle.embedding.weight.grad)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("rewiring", [RigLCallback, SETCallback])
def test_rewiring_a_cell(cell, rewiring):
    learn = small_learner(cell)
    learn.fit(1)
    sparsify(learn, 0.6, "uniform")
    layer = [each for each in learn.model.cell.modules() if isinstance(each, SparseLinear)][-1]
    columns, loss = layer.col_indices.clone(), learn.validate(0)[0]
    learn.fit(3, cbs=rewiring(every=3))
    assert layer.col_indices.shape == columns.shape
    assert not torch.equal(layer.col_indices, columns)
    assert learn.validate(0)[0] < loss
    assert_matches_recursion(learn, to_dense(copy.deepcopy(learn.model)))


def test_rigl_grows_where_the_gradient_over_all_levels_is_largest():
    learn = small_learner("rnn", small_dls(bs=40))
    sparsify(learn, 0.7, "uniform")
    oracle, (x, y) = to_dense(copy.deepcopy(learn.model)), learn.dls.one_batch()
    learn.loss_func(recursive_logits(oracle, learn.dls.word_vocab, x.trees), y).backward()
    weight = oracle.cell.compose.weight
    learn.fit(2, 0.0, cbs=RigLCallback(every=1, end=0.5, anneal=False))
    learn.model.cell.compose.values.data.fill_(1)
    kept, scores = learn.model.cell.compose.to_dense().weight != 0, weight.grad.abs()
    assert scores[kept & (weight == 0)].min() >= scores[~kept & (weight == 0)].max()


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("score", ["magnitude", "abs_contribution"])
def test_pruning_a_cell_and_storing_it_sparsely(cell, score):
    learn = small_learner(cell)
    learn.fit(3, cbs=PruneCallback(0.8, score, rounds=3))
    weights = torch.cat([each.weight.flatten() for each in learn.model.modules() if isinstance(each, nn.Linear)])
    assert (weights == 0).float().mean().item() == pytest.approx(0.8, abs=0.01)
    oracle = copy.deepcopy(learn.model)
    assert_matches_recursion(learn, oracle)
    to_sparse(learn, min_sparsity=0)
    assert_matches_recursion(learn, oracle)
    learn.fit(1)


class Seen(Callback):
    """The first training batch's input, output, weights and gradients."""

    def after_pred(self):
        if not self.train_iter:
            self.batch, self.logits = (self.x, self.y), self.pred.detach()
            self.weights = {name: each.detach().clone() for name, each in self.learn.model.named_parameters()}

    def before_step(self):
        if not self.train_iter:
            self.grads = {name: each.grad.clone() for name, each in self.learn.model.named_parameters()}


@pytest.mark.parametrize("cell", CELLS)
def test_dropconnect_is_recursion_with_masked_weights(cell):
    learn, seen = small_learner(cell), Seen()
    oracle = copy.deepcopy(learn.model)
    learn.fit(1, cbs=[DropConnectCallback(0.5), seen])
    oracle.load_state_dict(seen.weights)
    assert any((each == 0).any() for name, each in seen.weights.items() if name.startswith("cell") and each.ndim == 2)
    torch.testing.assert_close(seen.logits, recursive_logits(oracle, learn.dls.word_vocab, seen.batch[0].trees))


@pytest.mark.parametrize("cell", CELLS)
def test_dropout_reaches_the_cell_on_every_level(cell, monkeypatch):
    # A fixed scaling in place of the random mask makes the result independent of how nodes are grouped.
    monkeypatch.setattr(F, "dropout", lambda x, *_, **__: x * 0.5)
    learn, seen = small_learner(cell), Seen()
    oracle = copy.deepcopy(learn.model)
    for layer in (each for each in oracle.modules() if isinstance(each, nn.Linear)):
        layer.weight.data.mul_(0.5)
    rates = {name: 0.5 for name, each in learn.model.named_modules() if isinstance(each, nn.Linear)}
    learn.fit(1, cbs=[DropoutCallback(rates), seen])
    torch.testing.assert_close(seen.logits, recursive_logits(oracle, learn.dls.word_vocab, seen.batch[0].trees))


@pytest.mark.parametrize("callback", [DropoutCallback, BackdropCallback])
def test_the_dropout_callbacks_change_training_alone(callback):
    plain, learn = small_learner(), small_learner(cbs=callback(0.5))
    for each in (plain, learn):
        each.fit(1)
    assert not torch.equal(plain.model.cell.child_gates.weight, learn.model.cell.child_gates.weight)
    assert_matches_recursion(learn, learn.model)


@pytest.mark.parametrize("averaging", ["swa", "ema"])
def test_weight_averages_are_those_of_the_plain_run(averaging):
    plain, learn = small_learner(), small_learner()
    states = [copy.deepcopy(plain.model.state_dict())]

    def record(callback):
        if callback.training or averaging == "swa":
            states.append(copy.deepcopy(plain.model.state_dict()))

    torch.manual_seed(1)
    plain.fit(4, cbs=Callback(**{"after_epoch" if averaging == "swa" else "after_batch": record}))
    torch.manual_seed(1)
    learn.fit(4, cbs=SWACallback(start=2) if averaging == "swa" else EMACallback(0.9, warmup=False))
    expected = states[0]
    if averaging == "swa":
        expected = {name: (states[3][name] + states[4][name]) / 2 for name in expected}
    for state in states[1:] if averaging == "ema" else ():
        expected = {name: each.lerp(state[name], 0.1) for name, each in expected.items()}
    torch.testing.assert_close(learn.model.state_dict(), expected)


def tree_ensemble(dls, cell, **options):
    torch.manual_seed(0)
    member = partial(tree_model, dls, cell, 8, 6, dropout=0, emb_dropout=0)
    return quiet(ensemble_learner(dls, member, n=3, **tree_learner_args(cell, **options)))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("root_only", [False, True])
def test_each_member_of_an_ensemble_trains_as_it_would_alone(cell, root_only):
    dls, metrics = small_dls(shuffle=False, root_only=root_only), [root_accuracy, node_accuracy, accuracy]
    options = {"metrics": metrics, "opt_func": partial(Adagrad, initial_sum=0.1), "lr": 0.05}
    ensemble = tree_ensemble(dls, cell, cbs=GradientClip(), **options)
    alone = [
        quiet(Learner(dls, m, **tree_learner_args(cell, cbs=GradientClip(), **options)))
        for m in ensemble.model.models()
    ]
    for learn in (ensemble, *alone):
        learn.fit(2)
    for member, learn in zip(ensemble.model.models(), alone, strict=True):
        assert_same_weights(member, learn.model)
    scores = ensemble.member_scores()
    for column, name in enumerate(["valid_loss", "root_accuracy", "node_accuracy", "accuracy"], 1):
        assert list(scores[name]) == pytest.approx([learn.final_record[column] for learn in alone], rel=1e-5)
    probabilities, targets = ensemble.get_preds()
    torch.testing.assert_close(probabilities, torch.stack([learn.get_preds()[0] for learn in alone]).mean(0))
    assert ensemble.validate()[1] == pytest.approx(root_accuracy(probabilities, targets).item())


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("data", ["shuffle", "bootstrap"])
def test_an_ensemble_on_its_own_batches_predicts_annotates_and_exports(data):
    dls = small_dls()
    learn, tree = tree_ensemble(dls, "lstm", data=data, metrics=node_accuracy), dls.valid.items[0]
    learn.fit(1, cbs=AvgWeightsCallback(every=2))
    logits = [recursive_logits(member, dls.word_vocab, [tree]) for member in learn.model.models()]
    probabilities = torch.stack(logits).softmax(-1).mean(0)
    learn.show_results(max_n=1)
    learn.export()
    for each in (learn, load_learner("export.pkl")):
        torch.testing.assert_close(each.predict(tree)[2], probabilities[-1])
        assert each.annotate(tree) == tree.with_labels(probabilities.argmax(1).tolist())
    torch.testing.assert_close(learn.member(1).get_preds()[0][0], logits[1][-1].softmax(0))
    assert learn.averaged().predict(tree)[0] in dls.vocab


@pytest.mark.parametrize(
    "make",
    [
        partial(PruneCallback, 0.5, rounds=2, layers=["embedding"]),
        partial(PruneCallback, 0.5, "gradient", rounds=2, layers=["embedding"]),
        partial(DropConnectCallback, {"embedding": 0.5}),
    ],
    ids=["magnitude", "gradient", "dropconnect"],
)
def test_a_plugin_on_the_word_vectors_trains_as_it_does_with_dense_gradients(make):
    models = []
    for cbs in ([make()], [make(), Seen()], []):  # `Seen` reads gradients, so they are dense
        learn = small_learner()
        learn.fit(3, cbs=cbs)
        models.append(learn.model)
    assert_same_weights(*models[:2])
    assert not torch.allclose(models[0].embedding.weight, models[2].embedding.weight)
