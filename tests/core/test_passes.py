import random
from collections import deque
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Callback, CrossEntropyLossFlat, DataLoaders, Learner, accuracy, set_seed
from fastai.callback.all import ActivationStats, CSVLogger, EarlyStoppingCallback, MixUp, SaveModelCallback
from fastai.callback.core import CancelBatchException, CancelFitException
from fastai.metrics import F1Score
from fastcore.basics import noop
from torch import nn

from fastsparana.core.learner.passes import side_pass, side_scores


def learner(*cbs, path="."):
    set_seed(0)
    x = torch.randn(48, 4)
    items = list(zip(x, (x[:, 0] > 0).long(), strict=True))
    dls = DataLoaders.from_dsets(items[:32], items[32:], bs=8, num_workers=0, device="cpu")
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=[accuracy, F1Score()], cbs=list(cbs), path=path)
    learn.logger = noop
    return learn.remove_cbs([each for each in learn.cbs if each.name == "progress"])


def read(target, *args, **options):
    with side_pass(target, *args, **options) as steps:
        return list(steps)


class Scales(Callback):
    "Works only between its `before_fit` and its `after_fit`."

    factor = 1

    def before_fit(self):
        self.factor = 3

    def before_batch(self):
        self.learn.xb = (self.factor * self.x,)

    def after_pred(self):
        self.learn.pred = self.pred.flip(1)

    def after_fit(self):
        self.factor = 1


class Restless(Callback):
    "Keeps state of every kind, and its training depends on all of it."

    run_valid = False

    def before_fit(self):
        self.count, self.sizes, self.recent, self.total = 0, [], deque(maxlen=3), torch.zeros(())
        self.sources = random.Random(0), np.random.default_rng(0)
        self.own, self.numpys = self.sources

    def before_batch(self):
        self.count += 1
        self.sizes.append(len(self.x))
        self.recent.append(self.count)
        self.total += self.x.mean()
        noise = self.own.random() + self.numpys.random() + random.random() + np.random.rand()
        self.learn.xb = (self.x + noise + self.total + (len(self.sizes) + sum(self.recent)) / 100,)
        self.opt.set_hyper("wd", self.count / 100)


class Journal(Callback):
    def before_fit(self):
        (self.path / "journal").write_text("")

    def after_batch(self):
        with (self.path / "journal").open("a") as file:
            file.write(".")

    after_loss = after_epoch = after_fit = after_validate = after_batch


def test_scores_are_those_of_validate_before_and_after_a_fit():
    learn = learner(Scales())
    for _ in range(2):
        scores = side_scores(learn)
        assert list(scores) == ["valid_loss", "accuracy", "f1_score"]
        assert list(scores.values()) == pytest.approx(learn.validate())
        learn.fit(1)


def test_another_model_is_scored():
    learn, other = learner(Scales()), learner(Scales())
    other.fit(1, 0.1)
    own = learn.model
    assert side_scores(learn, model=other.model) == side_scores(other) != side_scores(learn)
    assert learn.model is own


@pytest.mark.parametrize(
    "when", ["before_fit", "before_train", "after_pred", "before_step", "after_train", "after_epoch"]
)
def test_passes_inside_a_fit_change_nothing_in_it(when, tmp_path):
    def passes(callback):
        learn = callback.learn
        side_scores(learn)
        with side_pass(learn, n_batches=2, training=True, train_model=True, gradients=True) as steps:
            for step in steps:
                step.loss.backward()
        with suppress(KeyboardInterrupt), side_pass(learn, training=True) as steps:
            next(steps)
            raise KeyboardInterrupt

    def outcome(folder, *cbs):
        folder.mkdir()
        trackers = Journal(), SaveModelCallback(every_epoch=True), EarlyStoppingCallback(patience=5)
        learn = learner(Scales(), Restless(), MixUp(), ActivationStats(), *trackers, *cbs, path=folder)
        learn.fit_one_cycle(2, 1e-2)
        records = learn.recorder.values, learn.recorder.lrs, len(learn.activation_stats.stats)
        return learn.model.state_dict(), records, (folder / "journal").read_text()

    found, expected = outcome(tmp_path / "a", Callback(**{when: passes})), outcome(tmp_path / "b")
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1:] == expected[1:]


def test_a_pass_after_a_fit_leaves_files_records_and_hooks(tmp_path):
    class Saves(Callback):
        def after_pred(self):
            self.learn.save("latest")

    learn = learner(Journal(), CSVLogger(), SaveModelCallback(), ActivationStats(), Saves(), path=tmp_path)
    learn.fit(2)

    def state():
        files = {each: each.stat().st_mtime_ns for each in Path(tmp_path).rglob("*")}
        hooks = [len(each._forward_hooks) for each in learn.model.modules()]
        return files, hooks, dict(vars(learn)), list(learn.recorder.values), learn.save_model.best

    before = state()
    side_scores(learn)
    read(learn, training=True)
    assert state() == before


def test_a_callback_for_training_acts_only_in_a_training_pass():
    class Zeroes(Callback):
        run_valid = False

        def before_batch(self):
            self.learn.xb = (0 * self.x,)

    learn = learner(Zeroes())
    assert [bool(step.xb[0].any()) for step in read(learn, training=True)] == [False] * 4
    assert [bool(step.xb[0].any()) for step in read(learn)] == [True] * 2


def test_a_pass_without_a_loss_gets_the_same_mixed_batches():
    learn = learner(MixUp())
    scored, unscored = (read(learn, training=True, loss_func=each) for each in (None, noop))
    assert all(step.loss > 0 for step in scored) and all(step.loss is None for step in unscored)
    torch.testing.assert_close([step[:3] for step in unscored], [step[:3] for step in scored])


def test_a_callback_can_skip_a_batch_and_cannot_end_the_pass():
    def choose(callback):
        raise CancelFitException if callback.iter else CancelBatchException

    assert len(read(learner(Callback(before_batch=choose)), training=True)) == 3


@pytest.mark.parametrize("fails", [False, True])
def test_what_a_callback_opens_for_a_batch_is_closed(fails):
    class Perturbs(Callback):
        def before_batch(self):
            self.cast = torch.autocast("cpu")
            self.cast.__enter__()
            self.model[0].bias.data += 1

        def after_pred(self):
            assert self.pred.dtype == torch.bfloat16
            if fails:
                raise OSError("on purpose")

        def after_batch(self):
            self.model[0].bias.data -= 1

    learn = learner(Perturbs())
    bias = learn.model[0].bias.detach().clone()
    with pytest.raises(OSError) if fails else nullcontext(), side_pass(learn) as steps:
        next(steps)
    torch.testing.assert_close(learn.model[0].bias, bias)
    assert not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_model_takes_tensors_tuples_and_dictionaries():
    class Keywords(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    class OneArgument(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    x, y = torch.randn(3, 4), torch.tensor([0, 1, 0])
    plain, keywords, one = nn.Linear(4, 2), Keywords(4, 2), OneArgument(4, 2)
    for batch in (x, [x], (x, y)):
        assert torch.equal(read(plain, [batch])[0].pred, plain(x))
    assert read(plain, iter([(x, y)]), loss_func=F.cross_entropy)[0].loss == F.cross_entropy(plain(x), y)
    assert read(keywords, [{"x": x, "labels": y}])[0].loss == keywords(x, y)["loss"]
    for batch in ({"x": x}, ({"x": x}, y)):
        assert torch.equal(read(one, [batch])[0].pred, one({"x": x}))
    with pytest.raises(ValueError, match="needs data"):
        read(plain)


def test_a_pass_can_run_inside_a_validation():
    found = []
    learn = learner(Callback(after_validate=lambda callback: found.append(side_scores(callback.learn))))
    assert list(learn.validate()) == pytest.approx(list(found[0].values()))


def test_a_callback_that_takes_part_writes_nothing_to_its_open_log(tmp_path):
    class Sizes(Callback):
        def before_batch(self):
            print(len(self.x), file=self.file)

    learn = learner(Sizes(), Callback(after_epoch=lambda callback: side_scores(callback.learn)))
    with open(tmp_path / "log", "w") as learn.sizes.file:
        learn.fit(1)
    assert (tmp_path / "log").read_text() == "8\n" * 6
