"""The rule for blocks, on classes that it has never heard of."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from fastai.torch_core import TensorImage
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fastsparana.core.memory import peak_memory
from fastsparana.sbp.blocks.finding import blocks_of
from fastsparana.sbp.context import stochastic_backprop
from fastsparana.sbp.report import checkpointed
from fastsparana.sbp.sites import Site
from tests.sbp.models import DOWNLOADABLE, Apply, downloadable, image, shaken
from tests.sbp.oracles import assert_matches_oracle, assert_same, oracle, step

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("p, ratio", [(0, 0.25), (0.2, 0.25), (0.2, 1)])
@pytest.mark.parametrize("name", DOWNLOADABLE)
def test_models_from_transformers(name, p, ratio, attention):
    model, inputs = downloadable(name, p, attn_implementation=attention)
    tolerance = 1e-5 if "Llama" in name else 1e-9  # its norm is in float32
    assert len(assert_matches_oracle(shaken(model), inputs, ratio, tolerance=tolerance)) == 3


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", DOWNLOADABLE[:4])
def test_their_own_checkpointing(name, reentrant):
    model, inputs = downloadable(name, 0.2)
    reference = copy.deepcopy(shaken(model))
    model.inner.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with stochastic_backprop(model) as sbp:
        actual = step(model, inputs)
    with oracle(reference, sbp.kept):
        assert_same(actual, step(reference, inputs))
    assert len(sbp.kept) == 3


def flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        step(model, inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", DOWNLOADABLE)
def test_a_step_takes_fewer_operations(name, attention):
    model, inputs = downloadable(name, attn_implementation=attention)
    ordinary = flops(model, inputs)
    with stochastic_backprop(model, whole_blocks=0):
        assert flops(model, inputs) < 0.92 * ordinary


def test_videomae_takes_the_memory_of_checkpointing():
    kind = pytest.importorskip("transformers").VideoMAEForVideoClassification
    model = kind(
        kind.config_class(image_size=32, patch_size=8, hidden_size=32, num_attention_heads=2, intermediate_size=128)
    )
    x, peaks = torch.randn(4, 16, 3, 32, 32), []
    model(x).logits.sum().backward()
    for context in (stochastic_backprop(model), checkpointed(model, [Site("", model, is_block=True)])):
        with context:
            peaks.append(peak_memory(lambda: model(x).logits.sum().backward()))
    assert peaks[0] < 1.1 * peaks[1]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, grad: -grad.roll(1, 1))


def written_through_a_view(x):
    y = x * 2
    y[:, :3].sigmoid_()
    return y


def overwritten_constant(x):
    constant = torch.ones(8, 8)
    y = x + constant
    constant += 1
    return y.sin() * constant


def with_a_hook(x):
    (y := x.sin()).register_hook(lambda grad: grad.cumsum(1).clamp(-1, 1) * (grad != 0))
    return y.cos()


def rounded_out_of_sight(x):
    y, z = x * 2, x * 3
    y.data = y.data.round()
    z.data.clamp_(-1, 1)
    return y.sin() + z.sin()


def with_its_own_generator(x):
    generator = torch.Generator().manual_seed(0)
    return x * torch.bernoulli(x.sigmoid(), generator=generator)


def partly_without_gradient(x):
    with torch.no_grad():
        scale = x.std(1, keepdim=True).cos()
    return x * scale + x.detach().sin()


# All keep the shape (8, 8, 8), in which a rule could mistake any axis for the tokens.
OPERATIONS = [
    *(lambda x, order=order: x.permute(order) for order in [(1, 0, 2), (0, 2, 1), (2, 0, 1)]),
    *(lambda x, dim=dim: x.softmax(dim) for dim in (0, 1, -1)),
    *(lambda x, dim=dim: x - x.mean(dim, keepdim=True) for dim in (0, -2, 2, (0, 2))),
    *(lambda x, dim=dim: torch.cat(x.chunk(2, dim)[::-1], dim) for dim in range(3)),
    *(lambda x, dim=dim: x * x.select(dim, 1).sin() for dim in range(3)),
    *(lambda x, dim=dim: x + x.sum(dim) for dim in range(3)),
    *(
        lambda x, shape=shape: x.reshape(shape).sin().reshape(8, 8, 8)
        for shape in [(-1,), (64, 8), (16, 32), (8, 2, 4, 8)]
    ),
    lambda x: x.reshape(8, 4, 2, 8).transpose(1, 2).reshape(8, 8, 8),
    lambda x: x.reshape(8, 4, 2, 8)[:, :4, :2].flatten(1, 2),
    lambda x: x.unflatten(2, (2, 4)).transpose(1, 2).flatten(0, 1).tanh().reshape(8, 8, 8),
    lambda x: torch.cat([x[:, ::2], x[:, 1::2]], 1),
    lambda x: x[:, None][:, 0, :8],
    lambda x: x[:, torch.arange(8).roll(1)],
    lambda x: x.mT,
    lambda x: x @ x.mT.tanh() / 8,
    lambda x: x[0].tanh() @ x / 8,
    lambda x: x @ x[1].tanh() / 8,
    lambda x: torch.baddbmm(x, x, x.tanh(), alpha=0.1),
    lambda x: F.linear(x, x[0].tanh(), x[0, 0]) / 8,
    lambda x: F.layer_norm(x, (8,), x[0, 0]),
    lambda x: F.layer_norm(x, (8, 8)),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: F.scaled_dot_product_attention(x, key=x, value=x, attn_mask=x[0], dropout_p=0.3, scale=0.2),
    lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(8, 8).tril(-1).bool(), 0.3),
    lambda x: F.dropout(x, 0.3),
    lambda x: F.dropout(x * 1, 0.3, inplace=True),
    lambda x: F.dropout(torch.cat([x, x], 2)[..., :8], 0.3),
    lambda x: F.dropout1d(x, 0.3),
    lambda x: F.rrelu(x, training=True),
    lambda x: x * torch.rand(8, 1) * random.random(),
    lambda x: F.batch_norm(x, None, None, training=True),
    lambda x: torch.where(x > 0, x, x.cumsum(1)),
    lambda x: (x * 1).masked_fill_(torch.eye(8).bool(), 0.5).relu_(),
    lambda x: torch.max(x, x.max(1, keepdim=True).values - 1),
    lambda x: 1 / (2 - x.sin()) ** 2,
    lambda x: torch.mul(other=x.roll(1, 1), input=x),
    lambda x: checkpoint(lambda x: F.dropout(x.sin(), 0.3), x, use_reentrant=False),
    lambda x: checkpoint(lambda x: F.dropout(x.sin(), 0.3), x, use_reentrant=True),
    Reversed.apply,
    written_through_a_view,
    overwritten_constant,
    with_a_hook,
    rounded_out_of_sight,
    with_its_own_generator,
    partly_without_gradient,
]


class OwnBlock(nn.Module):
    def __init__(self, operations=(), add=torch.add):
        super().__init__()
        between = [Apply(lambda self, x, each=each: each(x)) for each in operations]
        self.attn = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), *between)
        self.mlp, self.add = nn.Sequential(nn.Linear(8, 8), *between, nn.Linear(8, 8)), add

    def forward(self, x):
        x = self.add(x, self.attn(x))
        return self.add(x, self.mlp(x))


def assert_exact(operations, **options):
    model, inputs = nn.Sequential(*(OwnBlock(operations, **options) for _ in range(3))), image(8, 8, 8)
    reference = copy.deepcopy(model)
    random.seed(0)
    with stochastic_backprop(model, whole_blocks=2) as sbp:
        actual = step(model, inputs)
    random.seed(0)
    with oracle(reference, sbp.kept):
        assert_same(actual, step(reference, inputs), 1e-7)
    assert sbp.kept["0"].sum() == 2


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_in_a_branch(operation):
    assert_exact([operation])


@settings(derandomize=True, max_examples=50, phases=[Phase.generate], deadline=None, database=None)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=2, max_size=4))
def test_chains_of_operations_in_a_branch(operations):
    assert_exact(operations)


@pytest.mark.parametrize(
    "add",
    [lambda x, y: y + x, lambda x, y: y.add_(x), lambda x, y: (x * 1).add_(y), lambda x, y: torch.add(x, y, alpha=0.5)],
)
def test_ways_to_add_a_branch(add):
    assert_exact([], add=add)


@pytest.mark.parametrize("ratio", [0.25, 1])
def test_hooks_fire_once_and_a_loss_on_what_they_keep_has_its_whole_gradient(ratio):
    def gradients(model, context):
        kept = []
        for block in model:
            block.mlp[0].register_forward_hook(lambda module, args, y: kept.append(y))
        with context:
            (model(x).square().sum() + sum(each.abs().sum() for each in kept)).backward()
        assert len(kept) == 3
        return [each.grad for each in model.parameters()]

    model, x = nn.Sequential(*(OwnBlock([torch.tanh]) for _ in range(3))), torch.randn(2, 8, 8)
    reference, masks = copy.deepcopy(model), {"0": torch.arange(8) < 8 * ratio}
    actual = gradients(model, stochastic_backprop(model, ratio, sampler=lambda n, k: range(k), whole_blocks=2))
    assert_same(actual, gradients(reference, oracle(reference, masks)))


def test_a_retained_gradient_and_running_statistics():
    def retained(model, context):
        kept = []
        model[0].mlp[0].register_forward_hook(lambda module, args, y: kept.append(y) or y.retain_grad())
        with context:
            return step(model, inputs), kept[0].grad

    model, inputs = nn.Sequential(*(OwnBlock() for _ in range(3))), image(2, 8, 8)
    for block in model:
        block.attn.append(nn.BatchNorm1d(8))
    assert_same(
        retained(own := copy.deepcopy(model), stochastic_backprop(own, 1, whole_blocks=2)),
        retained(model, nullcontext()),
    )


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: (x * 2).contiguous()])
def test_positions_that_a_block_is_given_are_no_branch(prepare):
    class OwnBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.attn, self.mlp, self.norm = (
                nn.MultiheadAttention(8, 2, batch_first=True),
                nn.Linear(8, 8),
                nn.LayerNorm(8),
            )

        def forward(self, x, positions):
            keys = x + prepare(positions)
            x = x + self.attn(keys, keys, x)[0]
            return x + self.mlp(self.norm(x))

    def compute(self, x):
        positions = self.place(x)
        for block in self.blocks:
            x = block(x, positions)
        return x

    model = Apply(compute, place=nn.Linear(8, 8), blocks=nn.ModuleList(OwnBlock() for _ in range(3)))
    assert len(assert_matches_oracle(model, image(2, 8, 8))) == 2


@pytest.mark.parametrize("kind", [torch.Tensor, TensorImage])
def test_a_block_writes_to_the_callers_own_list_and_dict(kind):
    class Noting(OwnBlock):
        def forward(self, x, losses, notes):
            losses.append((y := super().forward(x)).square().mean())
            notes[len(notes)] = True
            return y

    def compute(self, x, losses, notes):
        for block in self.blocks:
            x = block(x, losses, notes=notes)
        return x

    model, losses, notes = Apply(compute, blocks=nn.ModuleList(Noting() for _ in range(6))), [], {}
    with stochastic_backprop(model):
        assert type(model(torch.randn(2, 8, 8).as_subclass(kind), losses, notes)) is kind
    assert len(losses) == len(notes) == 6


def test_blocks_are_found_between_stages_and_heads():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.key, self.query = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.key(x) * self.query(x)

    def stage():
        blocks = [OwnBlock() for _ in range(2)]
        for block in blocks:
            block.attn.extend([Head(), Head()])
        return Apply(lambda self, x: self.blocks(self.down(x)), down=nn.Linear(8, 8), blocks=nn.Sequential(*blocks))

    assert blocks_of(nn.Sequential(stage(), stage())) == ["0.blocks.0", "0.blocks.1", "1.blocks.0", "1.blocks.1"]


@pytest.mark.parametrize("part", ["", "0", "0.mlp"])
def test_compiled_parts(part):
    model, inputs = nn.Sequential(*(OwnBlock([torch.tanh]) for _ in range(3))), image(2, 8, 8)
    reference = copy.deepcopy(model)
    model.get_submodule(part).compile(backend="aot_eager")
    with stochastic_backprop(model) as sbp:
        actual = step(model, inputs)
    with oracle(reference, sbp.kept):
        assert_same(actual, step(reference, inputs))
    assert len(sbp.kept) == 2


def test_time_dim_names_the_axis_of_the_tokens():
    model = nn.Sequential(*(OwnBlock() for _ in range(3)))
    with stochastic_backprop(model, time_dim=0, whole_blocks=0) as sbp:
        model(x := image(12, 2, 8)[0]).sum().backward()
    assert torch.equal((x.grad != 1).flatten(1).any(1), sbp.kept["0"][0]) and sbp.kept["0"].sum() == 3


def test_blocks_without_a_branch_are_refused():
    model = nn.Sequential(*(OwnBlock(add=lambda x, y: y) for _ in range(3)))
    with stochastic_backprop(model), pytest.raises(ValueError, match="added no branch"):
        model(torch.randn(2, 8, 8))


def test_frozen_blocks_at_the_bottom_do_not_count():
    model = nn.Sequential(*(OwnBlock() for _ in range(6)))
    model[:3].requires_grad_(False)
    assert list(assert_matches_oracle(model, [torch.randn(2, 8, 8)])) == ["3", "4"]


def test_class_tokens_make_blocks_of_named_modules_that_are_not_found():
    model = Apply(lambda self, x: self.second(self.first(x)), first=OwnBlock(), second=OwnBlock())
    kept = assert_matches_oracle(model, image(2, 9, 8), modules=["first", "second"], class_tokens=1)
    assert not blocks_of(model) and [(mask[0, 0], mask.sum()) for mask in kept.values()] == [(True, 3)] * 2


def post_norm_stack(blocks, width=8, **options):
    layer = nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True, **options)
    return shaken(nn.TransformerEncoder(layer, blocks, enable_nested_tensor=False))


def test_a_post_norm_block_stores_only_the_inputs_of_its_norms():
    def peak(blocks):
        model = post_norm_stack(blocks, 16, dropout=0.0)
        with stochastic_backprop(model, 1 / 16, whole_blocks=2):
            model(x).sum().backward()
            return peak_memory(lambda: model(x).sum().backward())

    x = torch.randn(8, 32, 16)
    assert 2 < (peak(8) - peak(4)) / 4 / x.nbytes < 2.5


NORMS_BELOW = {
    "plain": lambda self, x: self.norm(x),
    "transposed": lambda self, x: self.norm(x.mT),
    "no parameters": lambda self, x: F.layer_norm(x, (8, 8)),
    "changed unseen": lambda self, x: torch.no_grad()(torch.Tensor.add_)(self.norm(x), 1),
    "checkpointed": lambda self, x: checkpoint(self.norm, x, use_reentrant=False),
    "fastai's class": lambda self, x: self.norm(x.as_subclass(TensorImage)),
}


@pytest.mark.parametrize("name", NORMS_BELOW)
def test_a_norms_output_is_made_again_exactly(name):
    model = nn.Sequential(shaken(Apply(NORMS_BELOW[name], norm=nn.LayerNorm(8))), post_norm_stack(3, dropout=0.2))
    reference, inputs = copy.deepcopy(model), image(2, 8, 8)
    with stochastic_backprop(model, 1, whole_blocks=2):
        assert_same(step(model, inputs), step(reference, inputs))
