"""The Triton kernels against the float64 oracle: on a GPU if there is one, or else under Triton's interpreter.

Triton reads TRITON_INTERPRET when it is imported, so test_triton.py runs this file in a process of its own.
"""

import itertools
import os

import pytest
import torch

from fastsparana.kernels.sparse import backends, column_orders
from fastsparana.kernels.sparse.triton_support import triton_works
from fastsparana.sparse.layers import SparseConv2d, SparseLinear
from tests.kernels.oracle import assert_matches_oracle, assert_near, conv_case, linear_case, skewed

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not INTERPRETED and not torch.cuda.is_available():
    pytest.skip("no GPU: test_triton.py runs these under the interpreter", allow_module_level=True)
cuda = pytest.importorskip("fastsparana.kernels.sparse.cuda")

DEVICE = "cpu" if INTERPRETED else "cuda"
CASES = pytest.mark.parametrize(
    ("case", "largest"), [(linear_case, 24 if INTERPRETED else 300), (conv_case, 4 if INTERPRETED else 40)]
)
on_a_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


both_backends = pytest.mark.parametrize("backend", ["cuda", "expanded"], indirect=True)


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    """The gathering kernels, unless a test asks for another backend."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(backends, "backend_name", lambda *_: getattr(request, "param", "cuda"))
    assert INTERPRETED or triton_works(torch.device(DEVICE))


@pytest.fixture
def sorts(monkeypatch):
    """Gets an entry whenever a pattern is sorted."""
    calls, sort = [], column_orders._sort
    monkeypatch.setattr(column_orders, "_sort", lambda *args: calls.append(1) or sort(*args))
    return calls


def check(layer, x, **options):
    assert_matches_oracle(layer.to(DEVICE), x.to(DEVICE), **options)


@both_backends
@CASES
def test_odd_shapes_and_skewed_rows(case, largest):
    for seed in range(7 if INTERPRETED else 12):
        check(*case(seed, largest))


@pytest.mark.parametrize("shape", [(70, 20), (2, 5, 4, 4)])
def test_long_lines_are_cut_into_pieces(shape, monkeypatch):
    monkeypatch.setattr(cuda, "_SPARE_WEIGHTS", 1)
    monkeypatch.setattr(cuda, "_ENOUGH_PROGRAMS", 0)
    layer = skewed(torch.nn.Linear(20, 70) if len(shape) == 2 else torch.nn.Conv2d(5, 20, 2), 0.02)
    assert layer.crow_indices.diff().max() > 4 * layer.nnz / layer.matrix_shape[0]
    check(layer, torch.randn(shape))


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=2)))
@both_backends
def test_any_subset_of_the_gradients(needs):
    layer = SparseLinear(9, 12, 0.7)
    layer.values.requires_grad_(needs[1])
    check(layer, torch.randn(5, 9), input_grad=needs[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@both_backends
def test_half_precision(dtype):
    check(SparseLinear(9, 12, 0.7).to(dtype), torch.randn(40, 9, dtype=dtype))
    with torch.autocast(DEVICE, dtype):
        check(SparseConv2d(2, 3, 2, 0.5), torch.randn(2, 2, 4, 4))


@pytest.mark.parametrize("limit", ["_LARGEST_GRID", "_PROGRAMS_WITH_DOTS"])
def test_programs_that_take_several_tiles(limit, monkeypatch):
    monkeypatch.setattr(cuda, limit, 2)
    check(SparseLinear(9, 12, 0.7), torch.randn(300, 9))


@both_backends
def test_int64_patterns():
    layer = SparseLinear(9, 12, 0.7)
    layer.crow_indices, layer.col_indices = layer.crow_indices.long(), layer.col_indices.long()
    check(layer, torch.randn(5, 9))


def layer_and_input(shape):
    layer = SparseLinear(8, 6, 0.5) if len(shape) == 2 else SparseConv2d(2, 6, 2, 0.5, stride=(1, 2))
    return layer.to(DEVICE), torch.randn(shape)


@pytest.mark.parametrize("shape", [(20, 8), (2, 2, 4, 4)])
def test_a_pattern_is_sorted_once_for_each_change(shape, sorts):
    layer, x = layer_and_input(shape)
    for changes in (1, 2):
        check(layer, x)
        check(layer, x[:1])
        assert len(sorts) == changes
        layer.load_state_dict(layer_and_input(shape)[0].state_dict())


@pytest.mark.parametrize("shape", [(20, 8), (2, 2, 4, 4)])
def test_a_change_that_torch_does_not_count_still_gives_the_right_gradients(shape, sorts):
    layer, x = layer_and_input(shape)
    check(layer, x)
    for own, other in zip(layer.buffers(), layer_and_input(shape)[0].buffers(), strict=True):
        own.data.copy_(other)
    check(layer, x)
    assert len(sorts) == 1


def test_stacked_patterns_are_sorted_once(sorts):
    layers, x = [SparseLinear(8, 6, 0.5).to(DEVICE) for _ in range(3)], torch.randn(20, 8, device=DEVICE)
    parameters, buffers = torch.func.stack_module_state(layers)
    for _ in range(2):
        y = torch.vmap(lambda *state: torch.func.functional_call(layers[0], state, x))(parameters, buffers)
        (grads,) = torch.autograd.grad(y.square().sum(), parameters["values"])
    assert len(sorts) == 1
    for layer, grad in zip(layers, grads, strict=True):
        assert_near(
            grad,
            torch.autograd.grad(
                torch.nn.functional.linear(x, layer.weight + 0, layer.bias).square().sum(), layer.values
            )[0],
        )


@pytest.mark.parametrize("asked_by", ["torch", "fastai"])
def test_deterministic_mode_repeats_to_the_bit(asked_by):
    layer = skewed(torch.nn.Linear(*((10, 8) if INTERPRETED else (2000, 1000))), 0.02).to(DEVICE)
    x = torch.randn(130, layer.in_features, device=DEVICE, requires_grad=True)
    torch.use_deterministic_algorithms(asked_by == "torch")
    torch.backends.cudnn.deterministic = asked_by == "fastai"
    try:
        check(layer, x)
        runs = [torch.autograd.grad(layer(x).square().sum(), (x, layer.values)) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("shape", [(5, 8), (1, 2, 3, 3)])
@pytest.mark.parametrize("column", [-1, 8, 2**16 + 1])
def test_a_column_edited_out_of_range_is_skipped(shape, column):
    layer = (SparseLinear(8, 4, 0.5) if len(shape) == 2 else SparseConv2d(2, 4, 2, 0.5)).to(DEVICE)
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    layer.values.data[3] = 0
    expected = [y := layer(x), *torch.autograd.grad(y.sum(), x)]
    layer.values.data[3], layer.col_indices.data[3] = 1, column
    for pair in zip([y := layer(x), *torch.autograd.grad(y.sum(), x)], expected, strict=True):
        assert_near(*pair)


@on_a_gpu
@both_backends
def test_full_sizes():
    check(SparseLinear(4096, 4096), torch.randn(256, 4096))
    check(skewed(torch.nn.Linear(40_000, 300), 0.001), torch.randn(100, 40_000))
    check(SparseConv2d(128, 128, 3, 0.95, padding=1), torch.randn(32, 128, 14, 14))


@on_a_gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    layer = SparseLinear(2**20, 64, 0.9999, bias=False, device="cuda")
    x = torch.randn(2**11 + 64, 2**20, device="cuda", requires_grad=True)
    y = layer(x)
    y.sum().backward()
    weight = layer.to_dense().weight.double()
    assert_near(y[-3:], x[-3:].double() @ weight.T)
    assert_near(x.grad[-1], weight.sum(0))


@on_a_gpu
@both_backends
def test_steps_never_synchronise_and_do_not_grow():
    model = torch.nn.Sequential(SparseConv2d(4, 8, 3, stride=2), torch.nn.Flatten(), SparseLinear(72, 100)).cuda()
    x = torch.randn(100, 4, 8, 8, device="cuda", requires_grad=True)
    model(x).sum().backward()
    allocated = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(200):
            model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() == allocated
