"""Lay images out so that a convolution is a sparse product with shifted rows, and needs no im2col."""

# Each channel becomes one long row, a plane, that holds the padded images one after another. A kernel tap then reads
# that row at a fixed shift. With a stride, a channel is dealt into one plane for each phase of the stride, in which the
# taps are again fixed shifts. Outputs are computed for every position of a plane, and those in the padding are dropped.

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def output_size(size: Sequence[int], window: Sequence[int]) -> tuple[int, int]:
    """The height and width of a convolution's output. `window` is kernel size, stride, padding, dilation, in pairs."""
    height, width = (
        (size[i] + 2 * window[4 + i] - window[6 + i] * (window[i] - 1) - 1) // window[2 + i] + 1 for i in (0, 1)
    )
    return height, width


class Axis(NamedTuple):
    """Entry `j` of the plane for `phase` holds pixel `j * stride + phase - padding`."""

    size: int
    extent: int  # entries of a plane for one image
    stride: int = 1
    padding: int = 0
    phases: int = 1


class PlaneLayout(NamedTuple):
    """Where the pixels of a batch of images go."""

    vertical: Axis
    horizontal: Axis

    @property
    def area(self) -> int:
        return self.vertical.extent * self.horizontal.extent

    @property
    def phases(self) -> int:
        return self.vertical.phases * self.horizontal.phases

    def fill(self, planes: Tensor, images: Tensor) -> None:
        """Copy `images` to the start of the zeroed rows of `planes`."""
        down, across = self
        margins = [n for axis in (across, down) for n in (axis.padding, _padding_after(axis))]
        images = images.view(*images.shape[:2], down.size, across.size)
        padded = F.pad(images, margins) if any(margins) else images
        self._pixels(planes, len(images)).copy_(self._phases_of(padded))

    def images(self, planes: Tensor, count: int) -> Tensor:
        """The `count` images that `planes` hold, with zeros for pixels that they leave out."""
        down, across = self
        pixels = self._pixels(planes, count)
        if down.stride == across.stride == 1:
            return pixels[:, :, down.padding :, 0, across.padding :, 0][..., : down.size, : across.size].contiguous()
        padded = planes.new_zeros(*pixels.shape[:2], down.extent * down.stride, across.extent * across.stride)
        self._phases_of(padded).copy_(pixels)
        return F.pad(padded, [n for axis in (across, down) for n in (-axis.padding, -_padding_after(axis))])

    def _phases_of(self, padded: Tensor) -> Tensor:
        down, across = self
        split = padded.unflatten(3, (across.extent, across.stride)).unflatten(2, (down.extent, down.stride))
        return split[:, :, :, : down.phases, :, : across.phases]

    def _pixels(self, planes: Tensor, count: int) -> Tensor:
        down, across = self
        split = planes[:, : count * self.area].view(-1, down.phases, across.phases, count, down.extent, across.extent)
        return split.permute(3, 0, 4, 1, 5, 2)


def _padding_after(axis: Axis) -> int:
    return axis.extent * axis.stride - axis.size - axis.padding


class Geometry(NamedTuple):
    """A convolution in terms of planes."""

    inputs: PlaneLayout
    outputs: PlaneLayout
    tap_phases: tuple[int, ...]  # for each tap, which of its channel's planes it reads
    tap_shifts: tuple[int, ...]  # and how far along

    @property
    def halo(self) -> int:
        return self.tap_shifts[-1]

    def pitch(self, positions: int, tile: int) -> int:
        """The length of a plane for `positions`: whole tiles, then room for the shifts to run into.

        It is an odd number of cache lines, so that planes do not compete for the same cache sets.
        """
        return 16 * (math.ceil((math.ceil(positions / tile) * tile + self.halo) / 16) | 1)

    def column_tables(self, channels: int) -> tuple[Tensor, Tensor]:
        """The plane and the shift that each column of the matrix reads, on the CPU."""
        phases, shifts = (torch.tensor(each, device="cpu") for each in (self.tap_phases, self.tap_shifts))
        first_planes = torch.arange(channels, device="cpu") * self.inputs.phases
        return (first_planes[:, None] + phases).flatten(), shifts.repeat(channels)


@functools.lru_cache(maxsize=256)
def geometry_of(size: tuple[int, int], window: tuple[int, ...]) -> Geometry:
    """The planes for images of `size`."""
    if window[:6] == (1, 1, 1, 1, 0, 0):
        # Pointwise: an image is one run of pixels, with no padding and no shifts.
        flat = PlaneLayout(Axis(1, 1), Axis(math.prod(size), math.prod(size)))
        return Geometry(flat, flat, (0,), (0,))
    inputs, outputs, taps = [], [], []
    for i, produced in enumerate(output_size(size, window)):
        kernel, stride, padding, dilation = window[i::2]
        taps.append([divmod(tap * dilation, stride) for tap in range(kernel)])
        # Without a stride, the padding before one row or image serves as the padding after the last one too.
        extent = max(produced, size[i] + padding) if stride == 1 else produced + taps[i][-1][0]
        inputs.append(Axis(size[i], extent, stride, padding, 1 + max(phase for _, phase in taps[i])))
        outputs.append(Axis(produced, extent))
    phases = tuple(down * inputs[1].phases + across for _, down in taps[0] for _, across in taps[1])
    shifts = tuple(down * inputs[1].extent + across for down, _ in taps[0] for across, _ in taps[1])
    return Geometry(PlaneLayout(*inputs), PlaneLayout(*outputs), phases, shifts)
