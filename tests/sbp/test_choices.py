"""What SBP takes a module for, and what it says when that saves or teaches nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.layers import TimeDistributed
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.models.resnet import BasicBlock

from fastsparana.sbp.context import stochastic_backprop
from tests.sbp.models import Apply, clips, encoder
from tests.sbp.oracles import assert_matches_oracle, assert_same, oracle, scale_gradient, step

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error:.*SBP")]


class Residual(nn.Module):
    def __init__(self, attends=False, gate=None):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.attends, self.gate, self.factor = attends, gate, None

    def forward(self, x):
        y = self.first(self.norm(x)).tanh()
        y = self.second(F.scaled_dot_product_attention(y, y, y) if self.attends else y)
        y = y if self.gate is None else self.gate(x) * y
        return x + (y if self.factor is None else scale_gradient(y, self.factor[..., None]))


BLOCKS = {
    "MLP": (Residual, (6,)),
    "attention": (lambda: Residual(attends=True), (5, 6)),
    "attention below images": (lambda: Residual(attends=True), (2, 5, 6)),
    "ConvNeXt": (lambda: CNBlock(4, 1.0, 0.0), (4, 5, 5)),
    "ResNet": (lambda: BasicBlock(4, 4), (4, 5, 5)),
}
LAYOUTS = {
    "folded": lambda self, x: self.blocks(x.flatten(0, 1)).unflatten(0, x.shape[:2]).cumsum(1),
    "loop": lambda self, x: torch.stack([self.blocks(each) for each in x.unbind(1)]).cumsum(0),
    "axis": lambda self, x: self.blocks(x).cumsum(1),
}


@pytest.mark.parametrize("modules", [["blocks"], ["blocks.0", "blocks.1"], ["blocks.1"]], ids=str)
@pytest.mark.parametrize(
    "block, layout",
    [
        *((block, "folded") for block in BLOCKS),
        *((block, "loop") for block in BLOCKS if block != "attention"),
        *(("MLP", "axis"), ("attention", "axis")),
    ],
)
def test_a_named_block_that_is_given_frames_is_their_encoder(block, layout, modules):
    make, shape = BLOCKS[block]
    model = Apply(LAYOUTS[layout], blocks=nn.Sequential(make(), make()), loops=layout == "loop")
    x = torch.randn(2, 8, *shape, requires_grad=True)
    kept = assert_matches_oracle(model, [x], axis=int(layout == "axis"), steps=3, modules=modules)
    assert {name: mask.sum(1).tolist() for name, mask in kept.items()} == {name: [2, 2] for name in modules}


def test_a_named_block_in_a_time_distributed_is_an_encoder():
    model = TimeDistributed(nn.Sequential(Residual(True), Residual(True)))
    assert assert_matches_oracle(model, [torch.randn(2, 8, 5, 6)], modules="module.0")["module.0"].shape == (2, 8)


@pytest.mark.parametrize("gate", [None, torch.sigmoid, lambda x: x], ids=["plain", "sigmoid", "stream"])
@pytest.mark.parametrize("attends, options", [(True, {}), (False, {"class_tokens": 0})])
def test_a_named_block_that_mixes_tokens_keeps_some_of_each_branch(attends, options, gate):
    model = Apply(LAYOUTS["axis"], blocks=nn.Sequential(Residual(attends, gate), Residual(attends, gate)))
    reference, x = copy.deepcopy(model), torch.randn(2, 8, 6, requires_grad=True)
    with stochastic_backprop(model, modules="blocks", **options) as sbp:
        actual = step(model, [x])
    assert {name: mask.sum() for name, mask in sbp.kept.items()} == {"blocks.0": 2, "blocks.1": 2}
    for name, mask in sbp.kept.items():
        reference.get_submodule(name).factor = mask
    assert_same(actual, step(reference, [x]))


def test_a_block_that_is_passed_over_is_named():
    model = nn.Sequential(*(Residual(True) for _ in range(3)))
    model[1].forward = lambda x: model[1].first(x)
    with stochastic_backprop(model), pytest.warns(UserWarning, match="passed over '1'"):
        model(torch.randn(2, 8, 6))


def temporal(cnn):
    def forward(self, x):
        return self.blocks(self.cnn(x.flatten(0, 1)).unflatten(0, x.shape[:2]))

    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return Apply(forward, cnn=cnn, blocks=nn.TransformerEncoder(layer, 3))


@pytest.mark.parametrize("norm", [False, True])
def test_an_encoder_below_a_temporal_transformer_is_found(norm):
    assert list(assert_matches_oracle(temporal(encoder(norm)), [clips()], steps=3)) == ["cnn"]


def test_temporal_blocks_alone_are_reported():
    model = temporal(nn.Sequential(encoder(), Apply(lambda self, x: x + x.roll(1, 0))))
    with stochastic_backprop(model) as sbp, pytest.warns(UserWarning, match="saves little.*modules='encoder'"):
        model(clips())
    assert list(sbp.kept) == ["blocks.layers.0", "blocks.layers.1"]


READERS = {
    "folded": (lambda self, x: self.cnn(x), {}),
    "one step at a time": (lambda self, x: self.cnn(x), {"low_mem": True}),
    "in the model's own loop": (lambda self, x: torch.stack([self.cnn(each) for each in x.unbind(1)], 1), None),
}


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("layout", READERS)
def test_frames_are_chosen_among_those_that_the_loss_reads(layout, norm):
    (encode, options), read = READERS[layout], torch.tensor([[0] * 7 + [1], [1] * 3 + [0] * 5])
    cnn = encoder(norm, 0.1) if options is None else TimeDistributed(encoder(norm, 0.1), **options)
    model = Apply(lambda self, x: encode(self, x) * read[..., None], cnn=cnn, loops=options is None)
    reference, x = copy.deepcopy(model), clips()
    for seed in range(6):
        with stochastic_backprop(model, modules="cnn") as sbp:
            actual = step(model, [x], seed)
        with oracle(reference, sbp.kept):
            assert_same(actual, step(reference, [x], seed))
        assert (sbp.kept["cnn"] * read).sum(1).tolist() == [1, 2]


def test_a_padded_clip_in_a_later_batch_is_noticed_at_once():
    model = Apply(lambda self, x, read: self.cnn(x) * read, cnn=TimeDistributed(encoder(False)))
    reference, x, read = copy.deepcopy(model), clips(1, 16), torch.ones(1, 16, 1)
    with stochastic_backprop(model) as sbp:
        for seed in range(8):
            read[:, 1:] = seed < 5
            actual = step(model, [x, read], seed)
            with oracle(reference, sbp.kept):
                assert_same(actual, step(reference, [x, read], seed))
            assert actual["grads"]["cnn.module.0.weight"].any()


def test_rescaling_stays_unbiased_where_few_frames_are_read():
    model, x = Apply(lambda self, x: self.cnn(x)[:, :4], cnn=TimeDistributed(nn.Linear(3, 2))), torch.ones(1, 8, 3)
    with stochastic_backprop(model, rescale=True):
        model(x).sum().backward()
    assert model.cnn.module.bias.grad.tolist() == [4, 4]


def test_tokens_are_chosen_among_those_that_the_loss_reads():
    blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2)
    model = Apply(lambda self, x: self.blocks(x)[:, -1], blocks=blocks)
    reference, x = copy.deepcopy(model), torch.randn(2, 16, 6)
    with stochastic_backprop(model, modules="blocks") as sbp:
        for seed in range(4):
            actual = step(model, [x], seed)
            with oracle(reference, sbp.kept):
                assert_same(actual, step(reference, [x], seed))
            assert all(mask[0, -1] and mask.sum() == 4 for mask in sbp.kept.values())
