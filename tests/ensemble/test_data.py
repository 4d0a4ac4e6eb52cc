"""A different batch for each member."""

import pytest
import torch
from fastai.basics import DataLoader, DataLoaders, Datasets, TfmdDL, Transform, load_learner, set_seed
from fastai.callback.all import GradientAccumulation
from torch.utils import data as torch_data
from torch.utils.data import TensorDataset

from fastsparana.ensemble.training import loaders
from tests.ensemble.support import SeenBatches, alone, assert_same_weights, make_dls, normed_mlp, together


def numbered(size, first=0):
    """Items whose first feature is their number."""
    x = torch.randn(size, 6)
    x[:, 0] = torch.arange(first, first + size)
    return TensorDataset(x, torch.randint(3, (size,)))


def dls_of(dataset, bs=4, kind=TfmdDL, **options):
    return DataLoaders(kind(dataset, bs=bs, **{"shuffle": True, "num_workers": 0} | options), make_dls().valid)


def numbers_seen(dls, epochs=2, **options):
    """The items of each epoch and member, in order."""
    learn = together(dls, cbs=SeenBatches(), **options)
    learn.fit(epochs)
    return [[torch.cat([x[:, 0] for x, _ in own]).tolist() for own in epoch] for epoch in learn.seen_batches.seen]


def collate(items):
    return tuple(map(torch.stack, zip(*items, strict=True)))


LOADERS = {
    "tensors": lambda: dls_of(numbered(18)),
    "list": lambda: dls_of(list(numbered(18)), kind=DataLoader),
    "torch": lambda: DataLoaders(torch_data.DataLoader(numbered(18), 4, shuffle=True), make_dls().valid),
    "own_collation": lambda: dls_of(numbered(18), create_batch=collate),
    "batch_transform": lambda: dls_of(numbered(18), after_batch=lambda t: t),
    "workers": lambda: dls_of(list(numbered(18)), num_workers=1, create_batch=collate),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_each_member_has_its_own_order_in_each_epoch(loader):
    orders = [order for epoch in numbers_seen(LOADERS[loader](), data="shuffle") for order in epoch]
    assert all(sorted(order) == list(range(18)) for order in orders)
    assert len(set(map(tuple, orders))) == 6


@pytest.mark.parametrize("size", [18, 19])
def test_shards_are_disjoint_and_stay_the_same(size):
    first, second = ([set(own) for own in epoch] for epoch in numbers_seen(dls_of(numbered(size)), data="shard"))
    assert first == second and sorted(item for own in first for item in own) == list(range(size))


def test_bootstrap_samples_are_drawn_once_with_replacement():
    first, second = (
        [sorted(own) for own in epoch] for epoch in numbers_seen(dls_of(numbered(100), 25), data="bootstrap")
    )
    assert first == second and first[0] != first[1]
    assert all(len(own) == 100 and 50 < len(set(own)) < 76 for own in first)


@pytest.mark.parametrize("wrap", [lambda source: source, dls_of, lambda source: dls_of(source).train])
def test_sources_of_unequal_lengths(wrap):
    sources = [wrap(numbered(size, first)) for size, first in [(12, 0), (5, 100), (2, 200)]]
    [seen] = numbers_seen(dls_of(numbered(8)), epochs=1, data=sources)
    assert [len(own) for own in seen] == [12] * 3
    assert [set(own) for own in seen] == [set(range(12)), set(range(100, 105)), {200, 201}]


@pytest.mark.parametrize("data", ["shuffle", "bootstrap"])
def test_a_weighted_sampler_is_respected(data):
    sampler = torch_data.WeightedRandomSampler([1.0] * 9 + [0.0] * 9, 18)
    dls = DataLoaders(torch_data.DataLoader(numbered(18), 4, sampler=sampler), make_dls().valid)
    [seen] = numbers_seen(dls, epochs=1, data=data)
    assert max(map(max, seen)) < 9 and seen[0] != seen[1]


def jitter(x):
    return x + 0.1 * torch.rand(x.shape) if x.is_floating_point() else x


@pytest.mark.parametrize("stage", ["after_item", "after_batch", "dataset"])
def test_random_transforms_are_fresh_in_each_epoch(stage):
    x, y = numbered(8).tensors
    in_dataset = Datasets(range(8), [lambda i: jitter(x[i]), lambda i: y[i]])
    dls = dls_of(in_dataset) if stage == "dataset" else dls_of(TensorDataset(x, y), **{stage: jitter})
    first, second = (sorted(epoch[0]) for epoch in numbers_seen(dls, data="shuffle"))
    assert all(a != b and int(a) == int(b) for a, b in zip(first, second, strict=True))


def test_data_too_large_for_a_table_gives_the_same_batches(monkeypatch):
    def seen():
        set_seed(0)
        return numbers_seen(dls_of(list(numbered(18))), data="bootstrap")

    from_table = seen()
    monkeypatch.setattr(loaders, "_TABLE_BYTES", 0)
    assert seen() == from_table


@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize("data", ["shuffle", "shard", "bootstrap", "kfold", "sources"])
def test_each_member_trains_as_alone_on_its_batches(data, backend):
    dls = make_dls(shuffle=True)
    data = [make_dls(size=size).train_ds for size in (40, 24, 16)] if data == "sources" else data
    learn = together(dls, normed_mlp, data=data, backend=backend, cbs=[SeenBatches(), GradientAccumulation(16)])
    model = learn.model.member_model(2)
    learn.fit(3, 3e-3)
    batches = [batch for epoch in learn.seen_batches.seen for batch in epoch[2]]
    alone(DataLoaders(DataLoader(batches), dls.valid), model, cbs=GradientAccumulation(16)).fit(1, 3e-3)
    assert_same_weights(learn.model.member_model(2), model)


class ShiftsInTraining(Transform):
    split_idx = 0

    def encodes(self, x):
        return x + 0.25 if x.is_floating_point() else x


def test_out_of_fold_predictions_come_from_the_member_that_never_saw_the_item():
    x, y = numbered(21).tensors
    datasets = Datasets(range(21), [lambda i: x[i], lambda i: y[i]], splits=[list(range(21)), []])
    dls = datasets.dataloaders(bs=4, num_workers=0, after_item=ShiftsInTraining(), drop_last=False)
    learn = together(dls, data="kfold", cbs=SeenBatches())
    learn.fit(1)
    folds = learn.member_folds()
    for member, batches in enumerate(learn.seen_batches.seen[0]):
        seen = set(torch.cat([x[:, 0] for x, _ in batches]).tolist())
        assert seen == {i + 0.25 for i in range(21) if folds[i] != member}
    members = learn.model.models()
    expected = torch.stack([members[fold](item) for item, fold in zip(x, folds, strict=True)]).softmax(1)
    torch.testing.assert_close(learn.oof_preds(), (expected, y))

    learn.save("folds", with_opt=False)
    loaded = together(dls, data="kfold")
    assert not torch.equal(loaded.member_folds(), folds)
    torch.testing.assert_close(loaded.load("folds", with_opt=False).oof_preds()[0], expected)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_holds_no_sources():
    x, y = numbered(8).tensors
    dls = Datasets(range(8), [lambda i: x[i], lambda i: y[i]], splits=[[0, 1, 2, 3], [4, 5]]).dataloaders(bs=2)
    together(dls, n=2, data=[numbered(5000), numbered(5000)]).export()
    assert (dls.path / "export.pkl").stat().st_size < 100_000
    with pytest.raises(ValueError, match="no sources"):
        load_learner("export.pkl").fit(1)


@pytest.mark.parametrize(
    ("dls", "options", "message"),
    [
        (lambda: dls_of(numbered(2)), {"data": "shard"}, "an item for each member"),
        (lambda: dls_of(numbered(9)), {"data": "kfold", "n": 1}, "at least 2 members"),
        (lambda: dls_of(numbered(9), drop_last=True), {"data": "shard"}, "less than one batch"),
        (lambda: dls_of(numbered(9)), {"data": [numbered(4), numbered(4)]}, "data has 2 entries"),
        (lambda: dls_of(numbered(9)), {"data": [numbered(4), [], numbered(4)]}, "Source 1 is empty"),
        (lambda: dls_of(numbered(9)), {"data": [dls_of(numbered(4), bs) for bs in (2, 2, 4)]}, "one batch size"),
        (lambda: dls_of(list(make_dls().train), None, DataLoader), {"data": "shuffle"}, "indexed dataset"),
    ],
)
def test_data_that_cannot_be_divided_is_refused(dls, options, message):
    with pytest.raises(ValueError, match=message):
        together(dls(), **options).fit(1)
