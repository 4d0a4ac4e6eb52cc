import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastsparana.sbp.context import stochastic_backprop
from fastsparana.sbp.samplers import Draw, Sampler, kept_count
from tests.sbp.models import (
    Video,
    clips,
    encoder,
)

NAMES = ["uniform", "diverse_feature", "diverse-gradient", "checkerboard"]


def choice(name, grid, ratios):
    draw = Draw(Sampler(name), ratios)
    made = draw.choice(grid)
    for need in ("features", "gradients"):
        made.tell(need, torch.arange(torch.Size(grid).numel())[None].sin())
    draw.close()
    return made


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.sampled_from(NAMES),
    st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple),
    st.lists(st.floats(1e-3, 1), min_size=1, max_size=3),
)
def test_sets_have_the_right_size_and_are_nested(name, grid, ratios):
    made, n = choice(name, grid, ratios), torch.Size(grid).numel()
    larger = set(range(n))
    for ratio in sorted(ratios, reverse=True):
        kept = set(made.weights(ratio)[0].nonzero().flatten().tolist())
        assert len(kept) == kept_count(n, ratio) >= 1 and kept <= larger
        larger = kept


@pytest.mark.parametrize("name, grid", [(name, (7,)) for name in NAMES] + [("checkerboard", (2, 2, 3))])
def test_weights_average_to_one_for_every_frame(name, grid):
    total = torch.zeros(2, torch.Size(grid).numel(), dtype=torch.float64)
    for _ in range(800):
        made = choice(name, grid, [0.7, 0.3])
        total += torch.cat([made.weights(0.7), made.weights(0.3)])
    assert (total / 800 - 1).abs().max() < 0.2


def test_uniform_takes_one_frame_of_each_chunk():
    for _ in range(20):
        assert choice("uniform", (16,), [0.25]).weights(0.25).bool().view(4, 4).sum(1).tolist() == [1, 1, 1, 1]


def test_checkerboard_neighbours_differ():
    board = choice("checkerboard", (4, 4, 4), [0.5]).weights(0.5).bool().view(4, 4, 4)
    assert all(board.diff(dim=axis).all() for axis in range(3))


@pytest.mark.parametrize("low_mem", [False, True])
@pytest.mark.parametrize("name", ["diverse_feature", "diverse_gradient"])
def test_diverse_samplers_take_one_frame_of_each_band_of_norms(name, low_mem):
    model, x = Video(encoder(norm=False), low_mem=low_mem), clips(3, 16)
    features = model.encoder(x)
    (gradients,) = torch.autograd.grad(model.head(model.rnn(features)[0].contiguous()).square().sum(), features)
    ranks = (features if name == "diverse_feature" else gradients).norm(dim=2).argsort().argsort()
    with stochastic_backprop(model, sampler=name) as sbp:
        model(x).square().sum().backward()
    assert (ranks[sbp.kept["encoder"]].view(3, 4) // 4).sort().values.tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize(
    "sampler, expected",
    [
        (lambda n, k: range(n - k, n), [[6, 7], [6, 7]]),
        (lambda n, k: (5, 0), [[0, 5], [0, 5]]),
        (lambda n, k: torch.arange(3).numpy(), [[0, 1, 2], [0, 1, 2]]),
        (lambda n, k: [[1, 2], [7, 0]], [[1, 2], [0, 7]]),
    ],
)
def test_a_function_as_sampler(sampler, expected):
    model, x = Video(), clips()
    with stochastic_backprop(model, sampler=sampler):
        model(x).sum().backward()
    assert [row.nonzero()[:, 0].tolist() for row in x.grad.flatten(2).any(2)] == expected


@pytest.mark.parametrize(
    "answer, message",
    [
        ([], "at least one"),
        ([0.5], "integer"),
        ([True] * 8, "integer"),
        ([8], "from 0 to 7"),
        ([-1], "from 0 to 7"),
        ([1, 1], "distinct"),
        ([[0], [1], [2]], r"shape \(3, 1\)"),
        ((torch.tensor([0]), torch.tensor([0.0])), "probabilities"),
        (None, "integer"),
    ],
)
def test_a_bad_answer_is_refused(answer, message):
    model = Video()
    with stochastic_backprop(model, sampler=lambda n, k: answer), pytest.raises(ValueError, match=message):
        model(clips())


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_draws_follow_the_seed_and_change_at_every_step(dropout):
    model, x = Video(encoder(dropout=dropout)), clips(1, 32)

    def draws(seed):
        torch.manual_seed(seed)
        for _ in range(4):
            with stochastic_backprop(model) as sbp:
                model(x)
            yield tuple(sbp.kept["encoder"][0].tolist())

    first = list(draws(0))
    assert first == list(draws(0)) != list(draws(1)) and len(set(first)) == 4


def test_a_model_with_dropout_sees_the_ordinary_stream_of_random_numbers():
    model, x = Video(encoder(dropout=0.2)), clips()
    torch.manual_seed(0)
    ordinary = [model(x) for _ in range(3)]
    torch.manual_seed(0)
    with stochastic_backprop(model, sampler=lambda n, k: torch.randperm(n)[:k]):
        torch.testing.assert_close([model(x) for _ in range(3)], ordinary)
