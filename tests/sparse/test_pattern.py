"""Patterns and random positions."""

import pytest
import torch

from fastsparana.sparse.pattern import check_pattern, flat_positions, pattern_from_positions, random_positions


@pytest.mark.parametrize("count", [0, 1, 20, 60, 63])
def test_positions_round_trip(count):
    positions = random_positions((9, 7), count)
    crow, col = pattern_from_positions(positions, (9, 7))
    check_pattern(crow, col, (9, 7))
    assert len(col) == count
    assert torch.equal(flat_positions(crow, col, 7), positions)


@pytest.mark.parametrize("count", [3, 7])
def test_free_positions_are_equally_likely(count):
    taken = torch.tensor([0, 5, 11])
    draws = torch.cat([random_positions((3, 4), count, exclude=taken) for _ in range(1500)])
    expected = torch.full((12,), count / 9).index_fill(0, taken, 0)
    assert not torch.isin(draws, taken).any()
    torch.testing.assert_close(draws.bincount(minlength=12) / 1500, expected, atol=0.05, rtol=0)


def test_indices_widen_only_when_they_must():
    for columns, dtype in ((2**31 - 1, torch.int32), (2**33, torch.int64)):
        positions = torch.tensor([columns - 1, 3 * columns - 1])
        crow, col = pattern_from_positions(positions, (3, columns))
        assert col.dtype == dtype
        assert torch.equal(flat_positions(crow, col, columns), positions)


def test_too_many_positions():
    with pytest.raises(ValueError, match="has 3 free"):
        random_positions((2, 2), 4, exclude=torch.tensor([1]))
