"""A trained model, and its export, give each of several threads what they give one."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from fastai.learner import load_learner

import fastsparana.all as fs
from tests.suite import stored_runs as runs

THREADS, CALLS = 4, 12
MODELS = """
ensemble ensemble_loop ensemble_recurrent ensemble_tabular fge fge_ensemble swa sparse sparse_ensemble masked
masked_ensemble rigl subset sbp dropout dropconnect tree_rnn tree_rntn tree_lstm tree_child_sum tree_ensemble
"""

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def inputs_for(learn, name):
    """A batch for each thread, no two of one size."""
    if name.startswith("tree"):
        trees = [fs.Tree.parse(each) for each in runs.TREES]
        return [(fs.TreeBatch.from_trees(trees[i:], learn.dls.word_vocab),) for i in range(THREADS)]
    *inputs, _ = learn.dls.valid.one_batch()
    return [tuple(each[i:] for each in inputs) for i in range(THREADS)]


def served_at_once(answer, questions, calls):
    start = Barrier(len(questions))

    def ask(question):
        start.wait()
        return [answer(question) for _ in range(calls)]

    with ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(ask, questions))


@pytest.mark.parametrize("name", MODELS.split())
def test_a_model_serves_several_threads(name):
    learn = runs.build(name)
    learn.fit(runs.EPOCHS)
    batches = inputs_for(learn, name)
    learn.export("export.pkl")
    with torch.no_grad():
        expected = [[learn.model.eval()(*batch)] * CALLS for batch in batches]
    weights = {key: each.clone() for key, each in learn.model.state_dict().items()}

    # The export has not run yet, so its threads also race to fill any cache.
    for model in (learn.model, load_learner("export.pkl").model.eval()):
        answer = torch.no_grad()(lambda batch, model=model: model(*batch))
        torch.testing.assert_close(served_at_once(answer, batches, CALLS), expected)
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ensemble_tabular", "tree_lstm", "tree_ensemble"])
def test_an_exported_learner_predicts_for_several_threads(name):
    learn = runs.build(name)
    learn.fit(1)
    learn.export("export.pkl")
    learn = load_learner("export.pkl")
    items = runs.TREES[:THREADS] if name.startswith("tree") else [runs.table().iloc[i] for i in range(THREADS)]
    expected = [[learn.predict(item)[2]] * 3 for item in items]
    torch.testing.assert_close(served_at_once(lambda item: learn.predict(item)[2], items, 3), expected)
    if name.startswith("tree"):
        assert served_at_once(learn.annotate, items, 3) == [[learn.annotate(item)] * 3 for item in items]
