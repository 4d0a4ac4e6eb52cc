"""Plain full-graph versions of SBP, and the comparison that most tests make with them."""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from fastai.layers import TimeDistributed
from fastai.torch_core import set_seed
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map

from fastsparana.core.learner.dispatch import ScopedCallback
from fastsparana.sbp.context import stochastic_backprop


def scale_gradient(y, factor):
    return y.detach() + (y - y.detach()) * factor.to(y.dtype).to(y.device)


@contextmanager
def frames_oracle(encoder, factors, axis=0):
    """`factors()` gives, on each call of `encoder`, the factor on each frame's gradient: 0 for a dropped frame."""
    current = []

    def batch_norm(norm, args, output):
        if not norm.training or not current[-1].any():
            return output
        x, shape = args[0], (1, -1, *[1] * (args[0].ndim - 2))
        rows, dims = current[-1].flatten() > 0, [0, *range(2, x.ndim)]
        kept = x[rows] if axis < 2 else x[:, :, current[-1][0] > 0]
        mean, variance = (
            statistic(x, dims).detach() + (statistic(kept, dims) - statistic(kept, dims).detach())
            for statistic in (torch.mean, partial(torch.var, correction=0))
        )
        y = (x - mean.view(shape)) / (variance.view(shape) + norm.eps).sqrt()
        return y * norm.weight.view(shape) + norm.bias.view(shape) if norm.affine else y

    def scale(y):
        if not (torch.is_tensor(y) and y.is_floating_point()):
            return y
        factor = current[-1] if axis else current[-1].flatten()
        shape = [1] * y.ndim
        shape[0], shape[axis] = len(factor), factor.shape[-1]
        return scale_gradient(y, factor.reshape(shape))

    with ExitStack() as stack:
        stack.enter_context(encoder.register_forward_pre_hook(lambda *_: current.append(factors())))
        for module in encoder.modules():
            if isinstance(module, _BatchNorm):
                stack.enter_context(module.register_forward_hook(batch_norm))
        stack.enter_context(encoder.register_forward_hook(lambda _, args, output: tree_map(scale, output)))
        yield


BRANCH_ENDS = {
    "TransformerEncoderLayer": ("dropout1", "dropout2"),
    "EncoderBlock": ("dropout", "mlp"),
    "Block": ("drop_path1", "drop_path2"),
    "SwinTransformerBlock": ("attn", "mlp"),
    "VideoMAELayer": ("attention.output.dropout", "output.dropout"),
    "ViTLayer": ("attention", "mlp"),
    "BertLayer": ("attention.output.dropout", "output.dropout"),
    "GPT2Block": ("attn.resid_dropout", "mlp"),
    "LlamaDecoderLayer": ("self_attn.o_proj", "mlp"),
    "OwnBlock": ("attn", "mlp"),
}


@contextmanager
def tokens_oracle(block, factor):
    def scale(module, args, y):
        if isinstance(y, tuple):
            return scale(module, args, y[0]), *y[1:]
        tokens_first = isinstance(block, nn.TransformerEncoderLayer) and not block.self_attn.batch_first
        shape = (-1, *[1] * (y.ndim - 1)) if tokens_first or y.ndim == 2 else (*y.shape[1:-1], 1)
        return scale_gradient(y, factor.view(shape))

    with ExitStack() as stack:
        for end in BRANCH_ENDS[type(block).__name__]:
            stack.enter_context(block.get_submodule(end).register_forward_hook(scale))
        yield


@contextmanager
def oracle(model, kept, axis=0):
    """The oracle of each module that `kept` has a mask, or gradient factors, for."""
    with ExitStack() as stack:
        for name, factor in kept.items():
            module = model.get_submodule(name)
            if type(module).__name__ in BRANCH_ENDS:
                stack.enter_context(tokens_oracle(module, factor))
                continue
            clocks = [
                each for each in model.modules() if isinstance(each, TimeDistributed) and module in each.modules()
            ]
            is_stepwise = getattr(model, "loops", False) or any(each.low_mem or each.tdim != 1 for each in clocks)
            factors = iter(factor.T if is_stepwise else [factor]).__next__
            encoder = module.module if isinstance(module, TimeDistributed) else module
            stack.enter_context(frames_oracle(encoder, factors, axis))
        yield


def step(model, inputs, seed=1):
    """One seeded forward and backward pass: the outputs, every gradient and every buffer."""
    inputs = tree_map(lambda x: x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x, inputs)
    model.zero_grad()
    torch.manual_seed(seed)
    outputs = tree_leaves(model(*inputs))
    loss = sum((y * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).sum() for y in outputs)
    with torch.autocast(loss.device.type, enabled=False):
        loss.backward()
    tensors = [*model.named_parameters(), *enumerate(filter(torch.is_tensor, tree_leaves(inputs)))]
    grads = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in tensors}
    return {"outputs": [y.detach() for y in outputs], "grads": grads, "buffers": dict(model.named_buffers())}


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_matches_oracle(model, inputs, keep_ratio=0.25, axis=0, steps=1, factor=1, tolerance=1e-9, **options):
    """Compare SBP with ordinary training (outputs, buffers) and with the oracle (gradients). Returns what was kept."""
    plain, reference = copy.deepcopy(model), copy.deepcopy(model)
    with stochastic_backprop(model, keep_ratio, **options) as sbp:
        for seed in range(steps):
            actual, ordinary = step(model, inputs, seed), step(plain, inputs, seed)
            with oracle(reference, {name: mask * factor for name, mask in sbp.kept.items()}, axis):
                expected = step(reference, inputs, seed)
            assert_same(actual["outputs"], ordinary["outputs"], tolerance)
            assert_same(actual["buffers"], ordinary["buffers"], tolerance)
            assert_same(actual["grads"], (ordinary if keep_ratio == 1 else expected)["grads"], tolerance)
    assert sbp.kept and not any("forward" in vars(each) for each in model.modules())
    return sbp.kept


class OracleCallback(ScopedCallback):
    """Trains with the oracle, on the frames that an `SBPCallback` kept."""

    def __init__(self, history):
        self.masks = iter(list(history))

    @contextmanager
    def during_batch(self):
        with oracle(self.learn.model, next(self.masks) if self.learn.training else {}):
            yield


def trained(learn, cbs, epochs=2):
    set_seed(1)
    learn.dls.train.rng.seed(1)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs, cbs=cbs)
    return learn.model.state_dict()
