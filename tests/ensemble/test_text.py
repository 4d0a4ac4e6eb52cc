"""fastai's AWD-LSTM, whose Learner has callbacks for one model."""

import numpy as np
import pytest
from fastai.basics import SGD, CategoryBlock, CrossEntropyLossFlat, DataBlock, IndexSplitter, ItemGetter, set_seed
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    LMLearner,
    TextBlock,
    TextLearner,
    Tokenizer,
    awd_lstm_lm_config,
    get_language_model,
    get_text_classifier,
)

from fastsparana.ensemble.learner import ensemble_learner
from tests.ensemble.support import assert_same_weights, quiet

SMALL, NO_DROPOUT = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}, 1e-9  # At 0, fastai's WeightDropout fails.


def texts(is_lm):
    rng = np.random.default_rng(0)
    rows = [(" ".join(rng.choice(list("abcdefgh"), rng.integers(4, 12))), i % 2) for i in range(48)]
    text = TextBlock(Tokenizer(BaseTokenizer(), rules=[]), is_lm=is_lm, seq_len=6, min_freq=1)
    parts = {"blocks": (text,)} if is_lm else {"blocks": (text, CategoryBlock), "get_y": ItemGetter(1)}
    block = DataBlock(get_x=ItemGetter(0), splitter=IndexSplitter(range(32, 48)), **parts)
    dls = block.dataloaders(rows, bs=8, num_workers=0, **({"seq_len": 6} if is_lm else {}))
    dls.train.shuffle = False
    if is_lm:
        return dls, lambda: get_language_model(AWD_LSTM, len(dls.vocab), awd_lstm_lm_config | SMALL, NO_DROPOUT)
    options = {"config": SMALL, "drop_mult": NO_DROPOUT, "lin_ftrs": [8], "ps": [0]}
    return dls, lambda: get_text_classifier(AWD_LSTM, len(dls.vocab[0]), 2, **options | {"config": dict(SMALL)})


@pytest.mark.parametrize("learner_cls", [TextLearner, LMLearner])
def test_activation_penalties_are_each_members_own(learner_cls):
    set_seed(0)
    dls, modelfn = texts(learner_cls is LMLearner)
    options = {"loss_func": CrossEntropyLossFlat(), "opt_func": SGD, "alpha": 20.0, "beta": 10.0}
    learn = quiet(ensemble_learner(dls, modelfn, n=3, **options))
    assert type(learn) is learner_cls
    solo = quiet(learner_cls(dls, learn.model.member_model(1), **options))
    for each in (learn, solo):
        each.fit(2, 0.02)
    assert_same_weights(learn.model.member_model(1), solo.model, 1e-4)
    assert learn.member_scores().valid_loss[1] == pytest.approx(solo.validate()[0], abs=1e-4)
