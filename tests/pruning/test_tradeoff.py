"""The table of quality, size and speed, against the steps that a user would take one by one."""

import time
from copy import deepcopy

import pytest
import torch
from fastai.metrics import accuracy
from fastai.text.models.awdlstm import WeightDropout
from torch import nn

from fastsparana.all import (
    model_sparsity,
    plot_tradeoff,
    prune,
    save_sparse,
    sparsity_curve,
    sparsity_tradeoff,
    to_sparse,
)
from fastsparana.pruning.analysis import tradeoff
from tests.pruning.cases import assert_same_state, data, ensemble, learner, mlp, state
from tests.pruning.test_kinds import Around

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("score", ["magnitude", "gradient", "wanda", "sparsegpt"])
def test_a_row_is_what_pruning_and_saving_give(score, tmp_path):
    learn = learner(mlp(0), metrics=accuracy)
    learn.fit(1, 1e-2)
    before, opt, moments = state(learn.model), learn.opt, deepcopy(learn.opt.state[learn.model[0].weight])
    table, curve = (
        sparsity_tradeoff(learn, [0.8, 0.5], score, "valid_loss"),
        sparsity_curve(learn, score, [0.8], "valid_loss"),
    )
    assert_same_state(learn.model, before)
    torch.testing.assert_close(learn.opt.state[learn.model[0].weight], moments)
    assert learn.opt is opt and learn.model.training == learn.model[0].training and not list(learn.model.buffers())
    assert table.index.tolist() == [0, 0.5, 0.8] and table.valid_loss[0] == pytest.approx(learn.validate()[0])
    save_sparse(to_sparse(prune(learn, 0.8, score), report=False), tmp_path / "model")
    assert table.valid_loss[0.8] == pytest.approx(learn.validate()[0]) == curve[score][0.8]
    assert table.model_sparsity[0.8] == model_sparsity(learn)
    assert table.megabytes[0.8] == (tmp_path / "model").stat().st_size / 1e6
    assert table.relative_size[0.8] == table.megabytes[0.8] / table.megabytes[0]


def test_a_bare_model_is_timed_on_the_work_that_is_given(monkeypatch):
    model, clock = nn.Sequential(nn.Linear(12, 400), nn.Dropout(), nn.Linear(400, 400)), [0.0]

    def work(each):
        assert not (each.training or torch.is_grad_enabled())
        clock[0] += 0.012 if each is model else 0.004

    monkeypatch.setattr(tradeoff, "time", type(time)("time"))
    tradeoff.time.perf_counter = lambda: clock[0]
    table = sparsity_tradeoff(
        model, [0.9, 0.95], "wanda", lambda each: each[0].weight.count_nonzero(), work, model[2], dl=iter([data()[0]])
    )
    assert table.speedup.tolist() == pytest.approx([1, 3, 3]) and table.milliseconds[0.9] == pytest.approx(4)
    assert table.quality.tolist() == [4800] * 3 and table.sparse_layers.tolist() == [0, 1, 1]
    assert model.training and model[2].weight.all()
    drawn = [ax.lines[0].get_ydata().tolist() for ax in plot_tradeoff(table)]
    assert drawn == [table[column].tolist() for column in ("quality", "megabytes", "speedup")]


@pytest.mark.parametrize(
    "build",
    [
        lambda: ensemble(mlp),
        lambda: learner(nn.utils.weight_norm(nn.Linear(12, 3))),
        lambda: learner(Around(WeightDropout(nn.LSTM(4, 4, batch_first=True), 0.5)), xy=data(32, (4, 4))),
    ],
    ids=["ensemble", "weight norm", "weight dropout"],
)
def test_models_that_are_hard_to_copy(build):
    learn = build()
    learn.fit(1)
    learn.model.train()(learn.dls.train[0][0])
    assert sparsity_tradeoff(learn, [0.5]).model_sparsity.tolist() == pytest.approx([0, 0.5], abs=0.01)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="needs quality="):
        sparsity_tradeoff(mlp(), inputs=data()[0])
    with pytest.raises(ValueError, match="no metric 'accuracy'"):
        sparsity_tradeoff(learner(mlp()), quality="accuracy")
    with pytest.raises(ValueError, match=r"in \[0, 1\), not 90"):
        sparsity_tradeoff(learner(mlp()), [90])
