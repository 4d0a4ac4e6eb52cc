import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from fastsparana.video import reading
from fastsparana.video.reading import open_video
from tests.video.files import numbered, numbers_of, write


def read(path, times, size=None):
    with open_video(path) as video:
        return video.read(times, size), video.duration


FORMATS = {
    "a.mp4": {},
    "fragments.mp4": {"options": {"movflags": "frag_keyframe+empty_moov"}},
    "long sound.mp4": {"sound": 12},
    "long sound.mkv": {"sound": 12},
    "12:30 é.MOV": {},
    "a.mkv": {},
    "live.mkv": {"options": {"live": "1"}},
    "a.ts": {},
    "a.flv": {},
    "a.h264": {},
    "h264.avi": {},
    "a.avi": {"codec": "mpeg4"},
    "a.webm": {"codec": "libvpx"},
    "a.wmv": {"codec": "wmv2"},
    "grey.mkv": {"codec": "ffv1", "pix_fmt": "gray"},
    "ten bits.mkv": {"codec": "ffv1", "pix_fmt": "yuv420p10le"},
    "transparent.mov": {"codec": "png", "pix_fmt": "rgba"},
}


@pytest.mark.parametrize("count, wanted", [(3, [0, 0, 1, 2, 2]), (90, [0, 11, 12, 47, 48, 71, 89])])
@pytest.mark.parametrize("name", FORMATS)
def test_the_frame_on_screen_is_read(name, count, wanted):
    path = write(Path(name).absolute(), numbered(count), **FORMATS[name])
    frames, duration = read(path.name, [(each + 0.5) / 10 for each in wanted])
    assert duration == pytest.approx(count / 10, abs=0.02) and frames.shape == (len(wanted), 32, 48, 3)
    assert numbers_of(frames) == [each % 30 for each in wanted]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate(name):
    tenths = [0, 1, 2, 30, 31, 32, 33, 80, 81, 82]
    frames, duration = read(write(name, numbered(10), "mpeg4", tenths), [0.15, 1.5, 2.95, 3.15, 7.9, 8.25])
    assert numbers_of(frames) == [1, 2, 2, 4, 6, 9] and duration == pytest.approx(8.3, abs=0.02)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_rotation_tag_is_obeyed(quarters, mirrored):
    picture = np.zeros((32, 48, 3), np.uint8)
    picture[:16, :16] = 200
    path = write(
        "a.mp4", [picture] * 2, prepare=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored)
    )
    shown = np.rot90(picture, quarters)[:, :: -1 if mirrored else 1]
    assert np.abs(read(path, [0])[0][0].astype(int) - shown).mean() < 3
    assert read(path, [0], (24, 8))[0].shape[1:3] == ((24, 16) if quarters % 2 else (24, 36))


def test_pixels_that_are_not_square():
    path = write("a.mp4", numbered(2), sample_aspect_ratio=Fraction(2))
    assert read(path, [0])[0].shape == (1, 32, 96, 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_a_long_file_is_neither_read_through_nor_held(name, monkeypatch):
    path, packets, counted = write(name, numbered(2000), "mpeg4"), reading._Track.packets, []
    monkeypatch.setattr(reading._Track, "packets", lambda self: (counted.append(1) or each for each in packets(self)))
    tracemalloc.start()
    frames, _ = read(path, [50.05, 120.55, 199.95])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert numbers_of(frames) == [500 % 30, 1205 % 30, 1999 % 30]
    assert len(counted) < 200 and peak < 100 * frames[0].nbytes


@pytest.mark.parametrize("name", ["a.mp4", "index first.mp4", "a.mkv", "sound.mkv", "a.avi"])
@pytest.mark.parametrize("damage", ["empty", "text", "half"])
def test_a_broken_file_is_named(name, damage):
    noise = list(np.random.default_rng(0).integers(256, size=(40, 32, 48, 3), dtype=np.uint8))
    options = {"movflags": "faststart"} if "index" in name else None
    path = write(Path(name), noise, "mpeg4", options=options, sound=4 * ("sound" in name))
    whole = path.read_bytes()
    path.write_bytes({"empty": b"", "text": b"Not found\n" * 99, "half": whole[: len(whole) // 2]}[damage])
    with pytest.raises(ValueError, match=f"Cannot read the video .*{name}"):
        read(path, [0.5, 3.5])


def test_a_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match="nothing"):
        read("nothing.mp4", [0])
