"""SBP with each other plug-in: whole fits, against the same fit with the oracle in SBP's place."""

import copy

import pytest

from fastsparana.averaging.trajectory import EMACallback, SWACallback
from fastsparana.dropout import BackdropCallback, DropConnectCallback, DropoutCallback
from fastsparana.ensemble.learner import ensemble_learner
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.pruning.callback import PruneCallback
from fastsparana.pruning.rewiring import RigLCallback, SETCallback
from fastsparana.sbp.callback import SBPCallback
from fastsparana.sbp.context import stochastic_backprop
from fastsparana.sparse.convert import sparsify, to_dense
from fastsparana.sparse.layers import SparseLayer
from tests.sbp.models import KINDS, learner, shaken, squared_error
from tests.sbp.oracles import OracleCallback, assert_matches_oracle, assert_same, oracle, step, trained

pytestmark = pytest.mark.usefixtures("float64")


def is_sparse(model):
    return any(isinstance(each, SparseLayer) for each in model.modules())


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("kind", KINDS)
def test_sparse_layers(kind, sampler):
    model, inputs = KINDS[kind](0.1)
    assert is_sparse(sparsify(shaken(model), 0.7, distribution="uniform"))
    dense = to_dense(copy.deepcopy(model))
    kept = assert_matches_oracle(model, inputs, sampler=sampler)
    with oracle(dense, kept):
        assert_same(step(dense, inputs, 0)["grads"][0], step_under_sbp(model, inputs, sampler)["grads"][0])


def step_under_sbp(model, inputs, sampler):
    with stochastic_backprop(model, sampler=sampler):
        return step(model, inputs, 0)


OTHERS = {
    "dropout": lambda: [DropoutCallback(0.2)],
    "own dropout layers": lambda: [DropoutCallback(0.3, own_layers=True)],
    "dropconnect": lambda: [DropConnectCallback(0.2)],
    "backdrop": lambda: [BackdropCallback(0.2)],
    "pruning": lambda: [PruneCallback(0.8, rounds=3)],
    "SWA": lambda: [SWACallback(0.5)],
    "EMA": lambda: [EMACallback(0.5)],
    "sparse with RigL": lambda: [RigLCallback(every=2)],
    "sparse with SET": lambda: [SETCallback(every=2)],
    "sparse with both dropouts": lambda: [DropoutCallback(0.2), DropConnectCallback(0.2)],
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_with_another_callback(kind, other):
    def fit(callback):
        learn = learner(kind)
        if other.startswith("sparse"):
            sparsify(learn, 0.5, distribution="uniform")
        return trained(learn, [callback, *OTHERS[other]()])

    sbp = SBPCallback(0.25)
    assert_same(fit(sbp), fit(OracleCallback(sbp.kept_history)))


@pytest.mark.parametrize("sampler", ["uniform", "diverse_gradient"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_member_of_an_ensemble_gets_its_own_oracles_gradient(kind, sampler):
    model = DataParallelEnsembleModule(2, lambda: shaken(KINDS[kind](0)[0]))
    members, (x,) = model.models(), KINDS[kind](0)[1]
    with stochastic_backprop(model, sampler=sampler) as sbp:
        output = model(x)
        output.square().sum().backward()
    for i, (member, drawn) in enumerate(zip(members, reversed(sbp._passes), strict=True)):
        with oracle(member, {name: call.mask() for name, call in drawn.calls.items()}):
            expected = member(x)
            expected.square().sum().backward()
        assert_same(output[:, i], expected)
        assert_same([each.grad[i] for each in model.stacked.parameters()], [each.grad for each in member.parameters()])
        assert_same([each[i] for each in model.stacked.buffers()], list(member.buffers()))


@pytest.mark.parametrize("kind", ["video", "pre-norm"])
def test_an_ensemble_of_sparse_models_with_rigl_trains_as_its_members_would_alone(kind):
    def callbacks():
        return [SBPCallback(sampler=lambda n, k: range(1, k + 1)), RigLCallback(every=2)]

    def build():
        return sparsify(shaken(KINDS[kind](0)[0]), 0.5, distribution="uniform")

    alone = learner(kind)
    learn = ensemble_learner(alone.dls, build, n=2, loss_func=squared_error, opt_func=alone.opt_func, lr=alone.lr)
    members = learn.model.models()
    trained(learn, callbacks())
    for member, together in zip(members, learn.model.models(), strict=True):
        alone.model, alone.opt = member, None
        assert_same(together.state_dict(), trained(alone, callbacks()))
