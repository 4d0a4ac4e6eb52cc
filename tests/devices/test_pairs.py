"""Each technique, and the pairs that share state or patches, trained on the device and repeated in plain torch."""

import pytest
import torch
from fastai.learner import load_learner

from tests.suite import oracle, techniques

PAIRS = """
ensemble+trees ensemble+sparse ensemble+sbp ensemble+dropconnect ensemble+prune ensemble+rigl ensemble+fge
averaging+set averaging+prune averaging+subset averaging+swa trees+sparse trees+dropout trees+prune trees+ema
sparse+dropconnect sparse+prune sbp+rigl sbp+dropout sbp+prune prune+ema prune+fge rigl+swa rigl+subset set+ema
"""
SEVERAL = "ensemble+sbp+rigl+dropconnect+ema"

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def predictions(learn, names, device):
    dl = techniques.build(*names, device=device).dls.valid
    return oracle.on_cpu(learn.get_preds(dl=dl)[0])


@pytest.mark.without_float64
@pytest.mark.parametrize("name", [*techniques.TECHNIQUES, *PAIRS.split(), SEVERAL])
def test_training_matches_plain_torch_and_the_export_predicts_anywhere(name, device, monkeypatch):
    names = name.split("+")
    learn, expected = oracle.train_and_compare(names, monkeypatch, device)
    assert {each.device for each in (*learn.model.parameters(), *learn.model.buffers())} == {device}

    learn.export("export.pkl")
    served = load_learner("export.pkl")
    for place in (torch.device("cpu"), device):
        served.dls.to(place)
        torch.testing.assert_close(predictions(served, names, place), expected, rtol=1e-4, atol=1e-5)
        assert {each.device for each in served.model.parameters()} == {place}


@pytest.mark.parametrize("name", ["averaging+prune+swa", "trees+set+ema", "sbp+rigl+fge", "ensemble+subset"])
@pytest.mark.parametrize("to_device", [True, False])
def test_a_checkpoint_resumes_on_the_other_side(name, to_device, device):
    names, places = name.split("+"), [torch.device("cpu"), device][:: 1 if to_device else -1]
    first, second = (techniques.build(*names, device=place) for place in places)
    first.fit(4)
    first.save("run")
    second.load("run")
    expected = predictions(first, names, places[0])
    torch.testing.assert_close(predictions(second, names, places[1]), expected, rtol=1e-4, atol=1e-5)
    second.fit(6, start_epoch=4)
    later = predictions(second, names, places[1])
    assert later.isfinite().all()
    assert not torch.allclose(later, expected)


@pytest.mark.parametrize("name", ["trees+dropout", "ensemble+trees", "averaging+prune+swa", "set+subset", SEVERAL])
def test_mixed_precision_trains(name, device):
    learn = techniques.build(*name.split("+"), device=device).to_fp16(init_scale=256.0)
    learn.fit(5)
    losses = [row[0] for row in learn.recorder.values]
    assert min(losses[1:]) < losses[0]
    assert all(each.dtype == torch.float32 and each.isfinite().all() for each in learn.model.parameters())
