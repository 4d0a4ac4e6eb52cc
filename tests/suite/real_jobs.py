"""Learners for whole jobs: a table, and a transformer that is pruned, distilled and trained with SBP."""

from copy import deepcopy

import numpy as np
import pandas as pd
import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.tabular.all import Categorify, TabularDataLoaders
from torch import nn

import fastsparana.all as fs
from tests.suite.techniques import Items, quiet, teacher_of


def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=200), "b": rng.normal(size=200), "kind": rng.choice(list("xyz"), 200)})
    return table.assign(y=table.a * table.b + (table.kind == "x") + rng.normal(size=200) / 2)


def table_learner(first_valid=0, **options):
    rows = list(range(first_valid, first_valid + 60))
    dls = TabularDataLoaders.from_df(frame(), ".", [Categorify], ["kind"], ["a", "b"], "y", valid_idx=rows)
    learn = fs.tabular_ensemble(dls, n=4, width=16, ranges={"lr": (3e-3, 0.3)}, **options)
    learn.select_members.patience = 2
    return quiet(learn)


class Bert(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
        rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        self.net = BertForSequenceClassification(BertConfig(vocab_size=20, initializer_range=0.3, **sizes, **rates))

    def forward(self, words):
        return self.net(words).logits


def transformer_learner(*cbs, distill=False):
    words = torch.randint(1, 20, (40, 8), generator=torch.Generator().manual_seed(0))
    items = list(zip(words, words[:, 1] % 2, strict=True))
    dls = DataLoaders(DataLoader(Items(items[:32]), bs=8, shuffle=True), DataLoader(Items(items[32:]), bs=8))
    model = teacher_of(Bert)
    teachers = [fs.DistillCallback(deepcopy(model), layers=["net.bert.encoder.layer.1"])] if distill else []
    return quiet(Learner(dls, fs.prune(model, 0.5), CrossEntropyLossFlat(), cbs=[*cbs, *teachers]))


JOBS = {
    "table": table_learner,
    "table_on_folds": lambda: table_learner(folds=2),
    "pruned_transformer_with_sbp": lambda: transformer_learner(fs.SBPCallback(0.5), fs.PruneCallback(0.75)),
    "distilled_transformer_with_sbp": lambda: transformer_learner(fs.SBPCallback(0.5), distill=True),
}
