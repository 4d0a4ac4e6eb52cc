import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.vision.all import (
    CategoryBlock,
    ClassificationInterpretation,
    DataBlock,
    FlipItem,
    Learner,
    Normalize,
    RandomErasing,
    RandomResizedCrop,
    RandomSplitter,
    TimeDistributed,
    accuracy,
    aug_transforms,
    load_learner,
    parent_label,
    set_seed,
)
from torch import nn

from fastsparana.all import SBPCallback, VideoBlock, get_video_files, verify_videos
from fastsparana.video.data import ReadClip
from tests.video.files import numbered, numbers_of, write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Still pictures of mixed sizes and lengths, red or blue."""
    folder, generator = tmp_path_factory.mktemp("videos"), np.random.default_rng(0)
    for i in range(12):
        picture = generator.integers(120, size=(4 + i % 3, 8 - i % 4, 3), dtype=np.uint8).repeat(6, 0).repeat(6, 1)
        picture[..., 2 * (i % 2)] += 120
        (label := folder / ("red", "blue")[i % 2]).mkdir(exist_ok=True)
        write(label / f"{i}.{'MKV' if i % 3 else 'avi'}", [picture] * (1 + i), "ffv1")
    for name in ("notes.txt", "._0.avi"):
        (folder / "red" / name).touch()
    return folder


def loaders(folder, block=None, workers=0, **options):
    blocks, splitter = (block or VideoBlock(4, 16), CategoryBlock), RandomSplitter(0.25, seed=0)
    block = DataBlock(blocks, get_items=get_video_files, get_y=parent_label, splitter=splitter, **options)
    return block.dataloaders(folder, bs=3, num_workers=workers, device="cpu")


def test_videos_are_found_and_broken_ones_listed(folder, tmp_path):
    files = get_video_files(folder)
    assert len(files) == 12 and list(files) == sorted(files) and len(get_video_files(folder, folders=["red"])) == 6
    (broken := tmp_path / "a.mp4").touch()
    assert verify_videos([*files, broken]) == [broken]
    with pytest.raises(ValueError, match=r"a\.mp4"):
        loaders(folder).test_dl([broken]).one_batch()
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        get_video_files("elsewhere")


def test_clips_are_jittered_in_training_alone():
    path, whole, part = write("a.mkv", numbered(28)), ReadClip(4, 8, None, "TCHW"), ReadClip(4, 8, 0.4, "TCHW")
    assert numbers_of(whole(path, split_idx=1)) == numbers_of(whole(path)) == [3, 10, 17, 24]
    assert numbers_of(part(path)) == [12, 13, 14, 15]
    drawn, parts = (np.array([numbers_of(read(path, split_idx=0)) for _ in range(12)]) for read in (whole, part))
    assert (drawn // 7 == np.arange(4)).all() and (np.ptp(drawn, axis=0) > 2).all()
    assert (np.ptp(parts, axis=1) <= 4).all() and np.ptp(parts[:, 0]) > 10


@pytest.mark.parametrize(
    "layout, shape", [("TCHW", (3, 4, 3, 16, 20)), ("CTHW", (3, 3, 4, 16, 20)), ("bthwc", (3, 4, 16, 20, 3))]
)
def test_layouts_hold_the_same_clips(folder, layout, shape):
    dls, usual = (
        loaders(
            folder,
            VideoBlock(4, (16, 20), layout=each),
            batch_tfms=Normalize.from_stats([0.1, 0.2, 0.3], [1, 2, 3], cuda=False),
        )
        for each in (layout, "TCHW")
    )
    x = dls.valid.one_batch()[0]
    assert x.shape == shape and x.is_contiguous() and torch.equal(x.as_frames(), usual.valid.one_batch()[0].as_frames())
    dls.show_batch()
    assert sum(len(ax.images) for ax in plt.gcf().axes) == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"block": VideoBlock(4, None), "item_tfms": [RandomResizedCrop(16), FlipItem()]},
        {"batch_tfms": [*aug_transforms(), Normalize(), RandomErasing(p=1)]},
    ],
    ids=["crop", "items", "batches"],
)
def test_all_frames_of_a_clip_are_augmented_alike(folder, options):
    dls = loaders(folder, **options)
    dls.train.shuffle = False
    (first, _), (second, _) = dls.one_batch(), dls.one_batch()
    assert first.shape == (3, 4, 3, 16, 16) and not torch.equal(first, second)
    assert all(torch.equal(first[:, 0], first[:, time]) for time in range(4))
    assert torch.equal(dls.valid.one_batch()[0], dls.valid.one_batch()[0])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_seed_repeats_an_epoch_and_the_next_differs(folder, workers):
    def epochs():
        set_seed(0)
        train = loaders(folder, workers=workers).train
        train.shuffle = False
        return [torch.cat([x for x, _ in train]) for _ in range(2)]

    first, again = epochs(), epochs()
    assert all(map(torch.equal, first, again)) and not torch.equal(*first)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_from_files_to_an_exported_classifier(folder):
    encoder = TimeDistributed(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model = nn.Sequential(encoder, nn.Flatten(), nn.Linear(16, 2))
    learn = Learner(loaders(folder, batch_tfms=Normalize()), model, metrics=accuracy, cbs=SBPCallback(), path=".")
    learn.fit(4, 0.05)
    assert learn.validate()[1] == 1
    learn.show_results()
    assert sum(len(ax.images) for ax in plt.gcf().axes) == 3
    ClassificationInterpretation.from_learner(learn).plot_top_losses(2)
    learn.export()
    for path in (folder / "red" / "0.avi", str(folder / "blue" / "1.MKV")):
        label, _, probabilities = load_learner("export.pkl").predict(path)
        assert label == parent_label(path) and torch.equal(probabilities, learn.predict(path)[2])


@pytest.mark.parametrize(
    "options", [{"frames": 0}, {"frames": 2.5}, {"size": (1, 2, 3)}, {"size": "big"}, {"seconds": 0}, {"layout": "HW"}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        VideoBlock(**options)
