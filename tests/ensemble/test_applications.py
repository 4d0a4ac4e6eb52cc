"""fastai's own learners, each from the function that builds one."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, language_model_learner, text_classifier_learner
from fastai.vision import all as vision
from torch import nn

from fastsparana.ensemble.learner import ensemble_learner
from tests.ensemble.support import assert_same_weights, quiet
from tests.ensemble.test_text import NO_DROPOUT, SMALL, texts


def body(**_):
    layers = [nn.Sequential(nn.Conv2d(i, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()) for i in (3, 4, 4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Linear(4, 2))


def pictures(target, get_y):
    images = list(np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8))
    block = vision.DataBlock((vision.ImageBlock, target), get_y=get_y, splitter=vision.EndSplitter(1 / 3))
    return block.dataloaders(images, bs=8, num_workers=0, shuffle=False), images[0]


def is_bright(image):
    return image.mean() > 127.5


def bright_pixels(image):
    return (image[..., 0] > 127).astype(np.uint8)


def classifier():
    dls, item = pictures(vision.CategoryBlock, is_bright)
    return dls, item, lambda: vision.vision_learner(dls, body, ps=0, lin_ftrs=[8], normalize=False)


def segmenter():
    dls, item = pictures(vision.MaskBlock(["dark", "bright"]), bright_pixels)
    return dls, item, lambda: vision.unet_learner(dls, body, normalize=False)


def recommender():
    ratings = pd.DataFrame(np.random.default_rng(0).integers(1, 6, size=(60, 3)), columns=["user", "film", "rating"])
    dls = CollabDataLoaders.from_df(ratings, bs=8, seed=0, shuffle=False)
    return dls, None, lambda: collab_learner(dls, n_factors=3, y_range=(0, 6))


def text_classifier():
    dls, options = texts(False)[0], {"pretrained": False, "drop_mult": NO_DROPOUT, "lin_ftrs": [8], "ps": [0]}
    return dls, "a b c", lambda: text_classifier_learner(dls, AWD_LSTM, config=dict(SMALL), **options)


def language_model():
    dls, options = texts(True)[0], {"pretrained": False, "drop_mult": NO_DROPOUT}
    return dls, None, lambda: language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | SMALL, **options)


@pytest.mark.parametrize("application", [classifier, segmenter, recommender, text_classifier, language_model])
def test_members_fine_tune_as_alone_and_the_export_predicts(application):
    vision.set_seed(0)
    dls, item, learner = application()
    learn, solo = quiet(ensemble_learner(dls, learner, n=2)), quiet(learner())
    assert type(learn) is type(solo)
    solo.model.load_state_dict(learn.model.member_model(1).state_dict())
    for each in (learn, solo):
        each.opt_func = vision.SGD
        each.create_opt()
        each.fine_tune(1, 1e-2)
    assert_same_weights(learn.model.member_model(1), solo.model, 1e-4)
    expected = (learn.member(0).get_preds(reorder=False)[0] + solo.get_preds(reorder=False)[0]) / 2
    torch.testing.assert_close(learn.get_preds(reorder=False)[0], expected, atol=1e-4, rtol=0)
    learn.export("all.pkl")
    loaded = quiet(vision.load_learner("all.pkl"))
    if item is not None:
        torch.testing.assert_close(loaded.predict(item)[2], learn.predict(item)[2])
    elif application is language_model:
        assert len(loaded.predict("a b", n_words=3, no_unk=False).split()) >= 2
