"""A run of linear layers, ReLUs, BatchNorms and dropouts, taken member by member while its activations are in the cache."""

# An activation is kept as a line for each feature, with the batch along the line and padded to whole vectors. The
# products then read the weights where they lie, and BatchNorm's sums run along a line. Lanes past the batch hold
# numbers that no sum takes in. ReLU and dropout overwrite their input, which keeps the signs that the backward pass needs.

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import Any

from numba import float32
from torch import Tensor

from fastsparana.kernels.ensemble.dropout import drop_lines
from fastsparana.kernels.ensemble.lanes import first_lanes, floats_at, minus, plus, times, zero_unless_positive
from fastsparana.kernels.ensemble.products import product
from fastsparana.kernels.jit import Floats, Longs, Native, helper
from fastsparana.kernels.transposing import transpose
from fastsparana.kernels.threads import run, scratch, threads_for
from fastsparana.kernels.vectors import LANES, at, call, given, load, multiply_add, splat, store, total

LINEAR, RELU, NORM, DROPOUT = range(4)
_KINDS = {"linear": LINEAR, "relu": RELU, "norm": NORM, "dropout": DROPOUT}

# The entries of a step in a program. `_SOURCE`, `_TARGET` and `_STATISTICS` count floats: see `_buffer`.
_KIND, _INPUTS, _OUTPUTS, _SOURCE, _TARGET, _STATISTICS, _TRAINING = range(7)
_WEIGHT, _BIAS, _MEAN, _VARIANCE, _WEIGHT_GRADIENT, _BIAS_GRADIENT, _FIELDS = range(7, 14)


@helper
def _buffer(kept: Floats, memory: Floats, offset: int) -> Floats:
    """A place in what the member keeps for the backward pass or, for a negative `offset`, in the thread's memory."""
    return at(kept, offset) if offset >= 0 else at(memory, ~offset)


@helper
def _own(address: int, member: int, size: int) -> Floats:
    return floats_at(address + 4 * member * size if address else 0)


@helper
def _rectify(lines: Floats, signs: Floats, width: int, rows: int, pitch: int) -> None:
    for line in range(width):
        for i in range(line * pitch, line * pitch + rows, LANES):
            store(lines, i, zero_unless_positive(load(lines, i, LANES), load(signs, i, LANES)))


@helper
def _sum(line: Floats, rows: int, origin: float) -> float:
    sums = splat(0, LANES)
    for i in range(0, rows, LANES):
        sums = plus(sums, first_lanes(minus(load(line, i, LANES), splat(origin, LANES)), rows - i))
    return total(sums)


@helper
def _dot(a: Floats, a_origin: float, b: Floats, b_origin: float, rows: int) -> float:
    sums = splat(0, LANES)
    for i in range(0, rows, LANES):
        left, right = minus(load(a, i, LANES), splat(a_origin, LANES)), minus(load(b, i, LANES), splat(b_origin, LANES))
        sums = plus(sums, first_lanes(times(left, right), rows - i))
    return total(sums)


@Native
def _normalize(
    step: Longs, member: int, rows: int, pitch: int, x: Floats, y: Floats, means: Floats, settings: Floats
) -> int:
    width, momentum, eps, share = step[_INPUTS], settings[0], settings[1], float32(1 / rows)
    weight, bias = _own(step[_WEIGHT], member, width), _own(step[_BIAS], member, width)
    running_mean, running_var = _own(step[_MEAN], member, width), _own(step[_VARIANCE], member, width)
    scales = at(means, width)
    # Each sum has a loop to itself, in which no line waits for another.
    for j in range(width):  # Differences from the first row keep their digits.
        line = at(x, j * pitch)
        means[j] = line[0] + _sum(line, rows, line[0]) * share if step[_TRAINING] else running_mean[j]
    for j in range(width):
        line = at(x, j * pitch)
        scales[j] = _dot(line, means[j], line, means[j], rows) * share if step[_TRAINING] else running_var[j]
    unbiased = float32(rows / (rows - 1))
    for j in range(width if step[_TRAINING] and given(running_mean) else 0):
        running_mean[j] += momentum * (means[j] - running_mean[j])
        running_var[j] += momentum * (scales[j] * unbiased - running_var[j])
    for j in range(width):
        scales[j] = float32(1) / math.sqrt(scales[j] + eps)
    for j in range(width):
        mean, scale = splat(means[j], LANES), splat(scales[j] * weight[j] if given(weight) else scales[j], LANES)
        shift = splat(bias[j] if given(bias) else float32(0), LANES)
        for i in range(j * pitch, j * pitch + rows, LANES):
            store(y, i, multiply_add(minus(load(x, i, LANES), mean), scale, shift))
    return 0


@Native
def _normalize_backward(
    step: Longs, member: int, rows: int, pitch: int, x: Floats, dy: Floats, means: Floats, sums: Floats
) -> int:
    width, share, zero = step[_INPUTS], float32(-step[_TRAINING] / rows), float32(0)
    weight, scales, dots = _own(step[_WEIGHT], member, width), at(means, width), at(sums, width)
    dweight, dbias = _own(step[_WEIGHT_GRADIENT], member, width), _own(step[_BIAS_GRADIENT], member, width)
    for j in range(width):
        sums[j] = _sum(at(dy, j * pitch), rows, zero)
        dots[j] = _dot(at(dy, j * pitch), zero, at(x, j * pitch), means[j], rows) * scales[j]
    for j in range(width):
        if given(dweight):
            dweight[j] += dots[j]
        if given(dbias):
            dbias[j] += sums[j]
        mean, scale = splat(means[j], LANES), splat(scales[j] * weight[j] if given(weight) else scales[j], LANES)
        slope, shift = splat(dots[j] * scales[j] * share, LANES), splat(sums[j] * share, LANES)
        for i in range(j * pitch, j * pitch + rows, LANES):
            through_statistics = multiply_add(minus(load(x, i, LANES), mean), slope, shift)
            store(dy, i, times(plus(load(dy, i, LANES), through_statistics) if share else load(dy, i, LANES), scale))
    return 0


@Native
def _forward(
    part: int, parts: int, n: int, rows: int, pitch: int, program: Longs, steps: int, settings: Floats, keys: Longs,
    x: Floats, x_member: int, x_pitch: int, all_kept: Floats, kept_size: int, all_memory: Floats, slot: int,
    kernels: Longs, y: Floats,
) -> int:  # fmt: skip
    memory, last = at(all_memory, 4 * part * slot), at(program, (steps - 1) * _FIELDS)
    for member in range(n * part // parts, n * (part + 1) // parts):
        kept = at(all_kept, member * kept_size)
        call(kernels[0], (at(x, member * x_member), x_pitch, memory, pitch, rows, program[_INPUTS], 1))
        for i in range(steps):
            step, own = at(program, i * _FIELDS), at(settings, i * (n + 1))
            source, target = _buffer(kept, memory, step[_SOURCE]), _buffer(kept, memory, step[_TARGET])
            inputs, outputs = step[_INPUTS], step[_OUTPUTS]
            if step[_KIND] == LINEAR:
                weight, bias = _own(step[_WEIGHT], member, inputs * outputs), _own(step[_BIAS], member, outputs)
                ahead = at(weight, inputs * outputs), inputs * outputs
                call(
                    kernels[1],
                    (weight, inputs, 1, source, pitch, target, pitch, outputs, inputs, rows, bias, 0, *ahead),
                )
            elif step[_KIND] == RELU:
                _rectify(source, source, inputs, rows, pitch)
            elif step[_KIND] == NORM:
                statistics = _buffer(kept, memory, step[_STATISTICS])
                call(kernels[2], (step, member, rows, pitch, source, target, statistics, own))
            else:
                drop_lines(source, source, inputs, rows, pitch, own[member], keys[i * n + member])
        width, result = last[_OUTPUTS], _buffer(kept, memory, last[_TARGET])
        call(kernels[0], (at(y, member * rows * width), width, result, pitch, rows, width, 0))
    return 0


@helper
def _pitch(length: int) -> int:
    """`length` in whole vectors. A multiple of 128 would crowd the lines into few sets of the cache."""
    padded = (length + LANES - 1) // LANES * LANES
    return padded if padded % 128 else padded + 16


@Native
def _backward(
    part: int, parts: int, n: int, rows: int, pitch: int, program: Longs, steps: int, settings: Floats, keys: Longs,
    x: Floats, x_member: int, x_pitch: int, all_kept: Floats, kept_size: int, all_memory: Floats, slot: int,
    kernels: Longs, dy: Floats, dx: Floats,
) -> int:  # fmt: skip
    memory, null = at(all_memory, 4 * part * slot), floats_at(0)
    first_width, last_width = program[_INPUTS], program[(steps - 1) * _FIELDS + _OUTPUTS]
    for member in range(n * part // parts, n * (part + 1) // parts):
        kept = at(all_kept, member * kept_size)
        gradient, spare, matrix = at(memory, slot), at(memory, 2 * slot), at(memory, 3 * slot)
        call(kernels[0], (at(dy, member * rows * last_width), last_width, gradient, pitch, rows, last_width, 1))
        call(kernels[0], (at(x, member * x_member), x_pitch, memory, pitch, rows, first_width, 1))
        for i in range(steps):  # The input was not kept, so what overwrote it runs again.
            if program[i * _FIELDS + _KIND] == RELU:
                _rectify(memory, memory, first_width, rows, pitch)
            elif program[i * _FIELDS + _KIND] == DROPOUT:
                drop_lines(
                    memory, memory, first_width, rows, pitch, settings[i * (n + 1) + member], keys[i * n + member]
                )
            else:
                break
        for i in range(steps - 1, -1, -1):
            step = at(program, i * _FIELDS)
            source, inputs, outputs = _buffer(kept, memory, step[_SOURCE]), step[_INPUTS], step[_OUTPUTS]
            if step[_KIND] == LINEAR:
                size, wide = inputs * outputs, _pitch(inputs)
                weight, dweight = _own(step[_WEIGHT], member, size), _own(step[_WEIGHT_GRADIENT], member, size)
                dbias = _own(step[_BIAS_GRADIENT], member, outputs)
                for j in range(outputs if given(dbias) else 0):
                    dbias[j] += _sum(at(gradient, j * pitch), rows, float32(0))
                if given(dweight):
                    call(kernels[0], (source, pitch, matrix, wide, inputs, rows, 1))
                    call(
                        kernels[1],
                        (
                            gradient,
                            pitch,
                            1,
                            matrix,
                            wide,
                            dweight,
                            inputs,
                            outputs,
                            rows,
                            inputs,
                            null,
                            1,
                            weight,
                            size,
                        ),
                    )
                if i or given(dx):
                    ahead = at(kept, kept_size), kept_size
                    call(
                        kernels[1],
                        (weight, 1, inputs, gradient, pitch, spare, pitch, inputs, outputs, rows, null, 0, *ahead),
                    )
                    gradient, spare = spare, gradient
            elif step[_KIND] == RELU:
                _rectify(gradient, source, inputs, rows, pitch)
            elif step[_KIND] == NORM:
                call(kernels[3], (step, member, rows, pitch, source, gradient, at(kept, step[_STATISTICS]), spare))
            else:
                drop_lines(
                    gradient, gradient, inputs, rows, pitch, settings[i * (n + 1) + member], keys[i * n + member]
                )
        if given(dx):
            call(kernels[0], (at(dx, member * rows * first_width), first_width, gradient, pitch, rows, first_width, 0))
    return 0


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Program:
    """A chain of `steps`, with outputs of `widths`, for inputs of the shape `(n, rows, features)`.

    `work` is the multiply-adds of one row. With `keeps`, the forward pass fills `kept_size` floats for each member,
    which the backward pass reads. `keys` holds a key for each step and member, if there is dropout.
    """

    def __init__(
        self, steps: Sequence[Any], shape: Sequence[int], widths: Sequence[int], work: int, keeps: bool,
        keys: Tensor | None,
    ) -> None:  # fmt: skip
        self.steps, (self.n, self.rows, inputs), self.keys = steps, shape, keys
        self.pitch, self.width, self.kept_size = _pitch.py_func(self.rows), widths[-1], 0
        self.statistics: list[int] = []  # where each step keeps its means, and then its inverse deviations
        self._slot, self._work = max(map(_pitch.py_func, (inputs, *widths))) * self.pitch, work * self.n * self.rows
        self._table, self._settings, source = array("q"), array("f"), ~0
        last_reader = max((i for i, step in enumerate(steps) if keeps and step.kind != "dropout"), default=0)
        for i, (step, outputs) in enumerate(zip(steps, widths, strict=True)):
            kind, target = _KINDS[step.kind], source
            if kind in (LINEAR, NORM):
                spare = ~0 if source == ~self._slot else ~self._slot
                target = self._reserve(outputs * self.pitch) if i < last_reader else spare
            self.statistics.append(self._reserve(2 * outputs) if kind == NORM and keeps else ~(2 * self._slot))
            self._table.extend((kind, inputs, outputs, source, target, self.statistics[-1], step.training))
            self._table.extend((0, 0, *map(_address, step.running), 0, 0))
            self._settings.extend((*step.settings, *[0.0] * (self.n + 1 - len(step.settings))))
            inputs, source = outputs, target

    def _reserve(self, size: int) -> int:
        start, self.kept_size = self.kept_size, self.kept_size + -(-size // 16) * 16
        return start

    def _run(self, kernel: Native, x: Tensor, kept: Tensor, pairs: dict[int, Sequence[Any]], *last: Any) -> None:
        table, parts = self._table[:], min(self.n, threads_for(self._work))
        for field, tensors in pairs.items():
            for i, tensor in enumerate(tensors):
                table[i // 2 * _FIELDS + field + i % 2] = _address(tensor)
        x = x if x.stride(2) == 1 else x.contiguous()
        kernels = array("q", [each.address for each in (transpose, product, _normalize, _normalize_backward)])
        _held, (memory,) = scratch(4 * parts * self._slot)
        program = table.buffer_info()[0], len(table) // _FIELDS, self._settings.buffer_info()[0], _address(self.keys)
        places = x.data_ptr(), *x.stride()[:2], kept.data_ptr(), self.kept_size, memory, self._slot
        run(
            kernel,
            parts,
            self.n,
            self.rows,
            self.pitch,
            *program,
            *places,
            kernels.buffer_info()[0],
            *map(_address, last),
        )

    def forward(self, x: Tensor, parameters: Sequence[Tensor | None], kept: Tensor) -> Tensor:
        """The output. `parameters` are each step's weight and bias, as contiguous stacks or None."""
        y = x.new_empty(self.n, self.rows, self.width)
        self._run(_forward, x, kept, {_WEIGHT: parameters}, y)
        return y

    def backward(
        self, x: Tensor, parameters: Sequence[Tensor | None], kept: Tensor, dy: Tensor,
        gradients: Sequence[Tensor | None], dx: Tensor | None,
    ) -> None:  # fmt: skip
        """Add the parameters' gradients to those of `gradients` that are given, and write that of `x` to `dx`."""
        self._run(_backward, x, kept, {_WEIGHT: parameters, _WEIGHT_GRADIENT: gradients}, dy.contiguous(), dx)
