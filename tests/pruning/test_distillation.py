"""DistillCallback against the loss written out, with and without its cache."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.mixup import MixUp
from fastai.learner import load_learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from fastai.optimizer import SGD
from torch import nn
from torch.testing import assert_close

from fastsparana.all import PruneCallback, model_sparsity
from fastsparana.pruning.distillation.callback import DistillCallback
from tests.pruning.cases import assert_same_state, convnet, data, ensemble, learner, mlp, state, weights

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:load_learner")


def kl(student, teacher, axis=-1):
    own, wanted = ((each / 2).log_softmax(axis) for each in (student, teacher))
    return 4 * F.kl_div(own, wanted, log_target=True, reduction="none").sum(axis).mean()


def assert_one_step(learn, callback, loss_of):
    """One step of plain SGD moves the model along the gradient of `loss_of` it."""
    expected = deepcopy(learn.model).train()
    loss_of(expected).backward()
    learn.opt_func = SGD
    learn.fit(1, 1.0, wd=0, cbs=callback)
    for found, each in zip(learn.model.parameters(), expected.parameters(), strict=True):
        assert_close(found, each - (0 if each.grad is None else each.grad))


def count_calls(model):
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


TASKS = {
    "classes": (CrossEntropyLossFlat(), (3,), lambda y: y, kl),
    "soft classes": (F.cross_entropy, (3,), lambda y: F.one_hot(y).float(), kl),
    "pixels": (lambda p, y: F.cross_entropy(p, y), (3, 2), lambda y: y[:, None].repeat(1, 2), lambda *e: kl(*e, 1)),
    "labels": (BCEWithLogitsLossFlat(), (3,), F.one_hot, F.mse_loss),
    "regression": (MSELossFlat(), (1,), lambda y: y, F.mse_loss),
}


@pytest.mark.parametrize("task", TASKS)
def test_the_loss_follows_the_task(task):
    loss_func, shape, target, divergence = TASKS[task]
    student, teacher = (
        nn.Sequential(convnet(), nn.Linear(3, torch.Size(shape).numel()), nn.Unflatten(1, shape)) for _ in range(2)
    )
    x, y = data(16)
    before, wanted = state(teacher), deepcopy(teacher).eval()(x).detach()
    learn = learner(student, xy=(x, target(y)), loss_func=loss_func)
    assert_one_step(
        learn, DistillCallback(teacher), lambda m: 0.1 * loss_func(m(x), target(y)) + 0.9 * divergence(m(x), wanted)
    )
    assert_same_state(teacher, before)
    assert teacher.training and all(each.grad is None for each in teacher.parameters())


class TakingDictionaries(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.distilbert, self.whole = model.distilbert, model

    def forward(self, batch):
        return self.whole(**batch)


def test_output_objects_layers_and_padding():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 30, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(**sizes, dropout=0, attention_dropout=0)
    student, teacher = (transformers.DistilBertForMaskedLM(config).double() for _ in range(2))
    tokens, lengths = torch.randint(30, (4, 9)), torch.tensor([[3], [6], [5], [2]])
    callback = DistillCallback(teacher, 1, layers="distilbert", layer_weight=3, cache=True)
    reference, calls = deepcopy(teacher), count_calls(teacher)
    for rows, width in (([0, 1, 2, 3], 7), ([2, 0], 5), ([3, 1], 9)):
        batch = {"input_ids": tokens[rows, :width], "attention_mask": (torch.arange(width) < lengths[rows]).long()}
        learn = learner(TakingDictionaries(student), loss_func=lambda out, y: out.logits.mean().float())
        learn.dls.loaders = [[(batch, batch["input_ids"])], []]

        def loss_of(model, batch=batch):
            real = batch["attention_mask"].bool()
            own, wanted = (each.distilbert(**batch)[0][real] for each in (model, reference))
            inner = F.mse_loss(own, wanted) / wanted.square().mean()
            return kl(model(batch).logits[real], reference(**batch).logits[real]) + 3 * inner

        assert_one_step(learn, callback, loss_of)
        student.zero_grad()
    assert len(calls) == 1


@pytest.mark.parametrize(("cache", "n_calls"), [(True, 8), (False, 24), (64 * 520, 16)])
def test_the_cache_changes_nothing_but_the_number_of_calls(cache, n_calls):
    teacher, learners = mlp(1), [learner(mlp(0)) for _ in range(2)]
    learners[0].fit(3, cbs=DistillCallback(teacher))
    calls, callback = count_calls(teacher), DistillCallback(teacher, cache=cache)
    learners[1].fit(3, cbs=callback)
    assert_close(weights(learners[1].model), weights(learners[0].model))
    assert len(calls) == n_calls
    nn.init.zeros_(teacher[0].bias)
    learners[1].fit(1, cbs=callback)
    assert len(calls) == n_calls + 8


def test_beside_pruning_and_mixup_and_left_out_of_exports(tmp_path):
    teacher = learner(mlp())
    learn = learner(mlp(), loss_func=CrossEntropyLossFlat(), path=tmp_path, cbs=[DistillCallback(teacher)])
    learn.fit(2, cbs=[PruneCallback(0.8), MixUp()])
    assert model_sparsity(learn) == pytest.approx(0.8, abs=0.01)
    learn.logger = print
    learn.dls.new_empty = lambda: None
    learn.export()
    assert not any(isinstance(each, DistillCallback) for each in load_learner(tmp_path / "export.pkl", cpu=False).cbs)


def test_members_learn_as_they_would_alone_and_teach_their_mean():
    teacher, learn, alone = mlp(), ensemble(mlp), mlp()
    alone.load_state_dict({key: each[1] for key, each in learn.model.stacked.state_dict().items()})
    for each in (learn, learner(alone)):
        each.fit(1, cbs=DistillCallback(teacher))
    assert_close(weights(alone), [each[1] for each in weights(learn.model.stacked)])
    x, y = data(16)
    wanted = learn.model(x).mean(1).detach()
    assert_one_step(learner(mlp(), xy=(x, y)), DistillCallback(learn, 1), lambda model: kl(model(x), wanted))


def test_mistakes_are_named():
    learn = learner(mlp())
    with pytest.raises(ValueError, match="shares weights"):
        learn.fit(1, cbs=DistillCallback(learn.model))
    with pytest.raises(ValueError, match=r"logits have the shapes \[\(16, 3\)\], and the teacher's \[\(16, 4\)\]"):
        learn.fit(1, cbs=DistillCallback(nn.Linear(12, 4)))
    for name, value in {"weight": 2, "temperature": 0, "cache": "yes", "layers": "nothing"}.items():
        with pytest.raises(ValueError, match=f"{name}|no module"):
            DistillCallback(mlp(), **{name: value})
