"""Run as a script, this checks each exported Learner in the working folder against its stored prediction."""

from pathlib import Path

import torch
from fastai.learner import load_learner


def predict(learn, item):
    return learn.get_preds(dl=[(item,)])[0] if torch.is_tensor(item) else learn.predict(item)[2]


if __name__ == "__main__":
    with open("checked.txt", "w") as checked:
        for path in Path().glob("*.pkl"):
            item, expected = torch.load(path.with_suffix(".pt"), weights_only=False)
            torch.testing.assert_close(predict(load_learner(path), item), expected, msg=path.name)
            print(path.name, file=checked)
