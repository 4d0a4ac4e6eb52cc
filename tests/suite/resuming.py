"""Run as a script, this finishes in a new process each run whose checkpoint is in the working folder."""

import random
import sys
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.optimizer import Adam
from fastai.torch_core import set_seed

from tests.suite import techniques

EPOCHS, SAVED_EPOCHS = 4, 2


class SeedEachEpoch(Callback):
    order = -5

    def before_train(self):
        set_seed(self.epoch)
        self.dls.train.rng = random.Random(self.epoch)


def learner(name):
    return techniques.build(*name.split("+"), opt_func=Adam).add_cb(SeedEachEpoch())


def finish(learn, **options):
    learn.fit_one_cycle(EPOCHS, 0.02, **options)
    return {"state": learn.model.state_dict(), "predictions": learn.get_preds()[0]}


def resume(name):
    set_seed(99)
    try:
        return finish(learner(name).load(name), start_epoch=SAVED_EPOCHS)
    except Exception as error:  # so that one run's failure is reported for that run alone
        return repr(error)


if __name__ == "__main__":
    torch.save({path.stem: resume(path.stem) for path in Path("models").glob("*.pth")}, sys.argv[1])
