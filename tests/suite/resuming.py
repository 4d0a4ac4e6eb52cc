"""Run as a script, this finishes in a new process each run whose checkpoint is in the working folder."""

import random
import sys
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.optimizer import Adam
from fastai.torch_core import set_seed

from tests.suite import techniques
from tests.suite.real_jobs import JOBS

EPOCHS, SAVED_EPOCHS = 5, 3


class SeedEachEpoch(Callback):
    order = -5

    def before_train(self):
        set_seed(self.epoch)
        self.dls.train.rng = random.Random(self.epoch)


def learner(name):
    learn = JOBS[name]() if name in JOBS else techniques.build(*name.split("+"), opt_func=Adam)
    return learn.add_cb(SeedEachEpoch())


def finish(learn, **options):
    learn.fit_one_cycle(EPOCHS, 0.02 if learn.lr < 0.2 else None, **options)
    history = learn.member_history().valid_loss.fillna(0).tolist() if hasattr(learn, "ensemble") else []
    return {"state": learn.model.state_dict(), "predictions": learn.get_preds()[0], "history": history}


def resume(name):
    set_seed(99)
    try:
        return finish(learner(name).load(name), start_epoch=SAVED_EPOCHS)
    except Exception as error:  # so that one run's failure is reported for that run alone
        return repr(error)


if __name__ == "__main__":
    torch.save({path.stem: resume(path.stem) for path in Path("models").glob("*.pth")}, sys.argv[1])
