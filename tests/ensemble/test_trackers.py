"""Each member stops, keeps its best weights and lowers its rate as it would alone."""

import pytest
from fastai.basics import error_rate
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from torch import nn

from fastsparana.averaging.trajectory import EMACallback
from tests.ensemble.support import alone, assert_same_weights, make_dls, together

RATES = [0.003, 0.1, 0.5]
TRACKERS = {
    "stop": lambda: [EarlyStoppingCallback(patience=2)],
    "save": lambda: [SaveModelCallback()],
    "lower": lambda: [ReduceLROnPlateau(patience=1, factor=3, min_lr=1e-3)],
    "all": lambda: [EarlyStoppingCallback(patience=3), SaveModelCallback(), ReduceLROnPlateau(patience=2)],
    "stop_an_average": lambda: [EarlyStoppingCallback(patience=1, min_delta=0.005), EMACallback(0.7)],
}


def net(width=8):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3))


@pytest.mark.parametrize("widths", [[8], [4, 8]], ids=["one_shape", "two_shapes"])
@pytest.mark.parametrize("name", TRACKERS)
def test_trackers_act_on_each_member(name, widths):
    dls = make_dls(size=24)
    learn = together(dls, net, None, grid={"lr": RATES, "width": widths}, cbs=TRACKERS[name]())
    starts = [learn.model.member_model(i) for i in range(learn.model.world_size)]
    learn.fit(10)
    history, best_epochs = learn.member_history(), set()
    for i, model in enumerate(starts):
        solo = alone(dls, model, cbs=TRACKERS[name]())
        solo.fit(10, RATES[i // len(widths)])
        assert_same_weights(learn.model.member_model(i), model, 1e-4)
        losses = [record[1] for record in solo.recorder.values]
        assert history[history.member == i].valid_loss.tolist() == pytest.approx(losses, abs=1e-4)
        best_epochs.add(losses.index(min(losses)))
    assert len(best_epochs) > 1


def test_a_tracker_can_watch_the_whole_ensemble():
    stopping = EarlyStoppingCallback(patience=1)
    stopping.whole_ensemble = True
    learn = together(make_dls(size=24), net, lr=0.3, cbs=stopping)
    learn.fit(20)
    losses = [record[1] for record in learn.recorder.values]
    assert losses[:-1] == sorted(losses[:-1], reverse=True)
    assert losses[-1] >= losses[-2]
    assert len(learn.member_history()) == 3 * len(losses)


def test_a_tracker_that_would_keep_the_worst_is_refused():
    learn = together(make_dls(), metrics=lambda p, y: error_rate(p, y), cbs=SaveModelCallback("nll"))
    with pytest.raises(ValueError, match="seek a high nll"):
        learn.fit(1)
