"""Bring activations into the layout of the inner loops, where samples are neighbours, and back."""

from __future__ import annotations

from fastsparana.kernels.jit import Floats, Native
from fastsparana.kernels.vectors import LANES, at, splat, store, transpose_square


@Native
def transpose(matrix: Floats, pitch: int, lines: Floats, width: int, samples: int, features: int, to_lines: int) -> int:
    """Copy between `matrix[sample, feature]` and `lines[feature, sample]`. Lines are filled up with zeros."""
    if to_lines and samples < width:
        for feature in range(features):
            for sample in range(samples // LANES * LANES, width, LANES):
                store(lines, feature * width + sample, splat(0, LANES))
    if samples < LANES or features < LANES:
        for feature in range(features):
            for sample in range(samples):
                if to_lines:
                    lines[feature * width + sample] = matrix[sample * pitch + feature]
                else:
                    matrix[sample * pitch + feature] = lines[feature * width + sample]
        return 0
    for i in range(0, samples, LANES):
        for j in range(0, features, LANES):
            # The last squares move back to fit, and copy some entries twice.
            sample, feature = min(i, samples - LANES), min(j, features - LANES)
            in_matrix, in_lines = at(matrix, sample * pitch + feature), at(lines, feature * width + sample)
            if to_lines:
                transpose_square(in_matrix, pitch, in_lines, width)
            else:
                transpose_square(in_lines, width, in_matrix, pitch)
    return 0
