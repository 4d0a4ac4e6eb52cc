"""Small videos whose brightness tells which frame is which."""

from fractions import Fraction

import numpy as np
import pytest

av = pytest.importorskip("av")


def numbered(count, height=32, width=48):
    return [np.full((height, width, 3), 8 * (i % 30) + 8, np.uint8) for i in range(count)]


def numbers_of(frames):
    return (np.asarray(frames, float).reshape(len(frames), -1).mean(1) / 8 - 1).round().astype(int).tolist()


def write(path, pictures, codec="libx264", tenths=None, prepare=None, sound=0, options=None, **settings):
    """A video of ten frames a second, or whose frames appear at these `tenths` of a second."""
    with av.open(str(path), "w", options=options) as file:
        height, width, _ = pictures[0].shape
        stream = file.add_stream(codec, rate=10, width=width, height=height, **{"gop_size": 12} | settings)
        if codec == "libx264":
            stream.options = {"crf": "8", "bf": "2", "b_strategy": "0", "sc_threshold": "0", "threads": "1"}
        if prepare:
            prepare(stream)
        audio = file.add_stream("aac", rate=8000, layout="mono") if sound else None
        for picture, tenth in zip(pictures, tenths or range(len(pictures)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*audio.encode(silence), *audio.encode()])
    return path
