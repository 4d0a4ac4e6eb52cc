"""Run as a script, this checks each exported Learner in the working folder against its stored prediction.

With `--apart`, each is the first thing to import fastsparana in a process of its own.
"""

import multiprocessing
import sys
from pathlib import Path

import fastai.tabular.all
import fastai.vision.all  # noqa: F401
import torch
from fastai.learner import load_learner


def predict(learn, item):
    return learn.get_preds(dl=[(item,)])[0] if torch.is_tensor(item) else learn.predict(item)[2]


def check(path):
    learn = load_learner(path)
    item, expected = torch.load(path.with_suffix(".pt"), weights_only=False)
    torch.testing.assert_close(predict(learn, item), expected, rtol=1e-4, atol=1e-5)
    with open("checked.txt", "a") as checked:
        print(path.name, file=checked)


def check_apart(path):
    process = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn").Process(
        target=check, args=(path,)
    )
    process.start()
    process.join()
    assert process.exitcode == 0, path
    assert "fastsparana" not in sys.modules


if __name__ == "__main__":
    for path in Path().glob("*.pkl"):
        (check_apart if "--apart" in sys.argv else check)(path)
