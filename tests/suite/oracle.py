"""Plain torch that repeats a recorded run: separate dense models, recursion for trees, and masks and averages by hand.

Which weights to prune, grow or train is read from the run, and each plug-in's own tests check those choices.
Everything that follows from them is computed here.
"""

from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import torch
from torch import nn

from fastsparana.core.learner.dispatch import ScopedCallback
from fastsparana.core.members import member_slices, module_tree
from fastsparana.demo.listops import RecursiveModel
from fastsparana.sparse.layers import SparseLayer
from tests.suite import techniques
from tests.suite.techniques import DECAY, KEPT_FRAMES, RATE


def smooth_dropout(x, p=0.5, training=True, inplace=False):
    """Stands in for `F.dropout`: its mask depends on the values alone, whatever their batching or storage."""
    return x * (1 - p * torch.cos(3 * x.detach())) if training else x


def dense_weights(model):
    """For each member, its parameters in dense form, by name."""
    tensors = {}
    for name, module in module_tree(model).named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            key, parameter = ("weight", module.weight + 0) if key == "values" else (key, parameter)
            tensors[f"{name}.{key}"] = member_slices(model, parameter.detach().clone())
    return [dict(zip(tensors, member, strict=True)) for member in zip(*tensors.values(), strict=True)]


def layer_names(model):
    return [name for name, each in module_tree(model).named_modules() if isinstance(each, nn.Linear | SparseLayer)]


class Recording(ScopedCallback):
    """Each training batch, with the weights after its step and again after any pruning or rewiring."""

    order = -1000

    def __init__(self):
        self.steps, self.first = [], None

    def before_step(self):
        self.first = self.first or dense_weights(self.model)
        self.batch = self.x, self.y, self.opt.hypers[-1]["lr"]

    def after_batch(self):
        self.stepped = dense_weights(self.model)

    @contextmanager
    def around_batch(self):
        yield
        if self.training:
            self.steps.append((*self.batch, self.stepped, dense_weights(self.model)))


def _drop_input(layer, args):
    return smooth_dropout(args[0], RATE, layer.training)


def _drop_gradient(layer, args):
    return args[0].detach() + (args[0] - args[0].detach()) * (1 - RATE)


def _detach_dropped_frames(encoder, args, features):
    kept = torch.tensor([frame in KEPT_FRAMES for frame in range(features.shape[1])])
    return torch.where(kept[:, None], features, features.detach())


class PlainModel:
    def __init__(self, names, dls, weights):
        self.names, self.first, self.weights = names, weights, deepcopy(weights)
        self.module = RecursiveModel(techniques.tree_model(dls)) if "trees" in names else techniques.ClipModel()
        self.layers = [f"{name}.weight" for name in layer_names(self.module)]
        self.average, self.averaged_epochs, self.snapshots = None, 0, []
        # In both models every linear layer but the first reads a hidden activation.
        for name in layer_names(self.module)[1:]:
            for technique, hook in (("dropout", _drop_input), ("backdrop", _drop_gradient)):
                if technique in names:
                    self.module.get_submodule(name).register_forward_pre_hook(hook, prepend=True)
        if "sbp" in names:
            self.module.encoder.register_forward_hook(_detach_dropped_frames)

    def step(self, x, y, lr, loss_func):
        def loss(weights):
            if "dropconnect" in self.names:
                weights = weights | {name: smooth_dropout(weights[name], RATE) for name in self.layers}
            return loss_func(torch.func.functional_call(self.module.train(), weights, (x,)), y)

        leaves = {name: each.clone().requires_grad_() for name, each in self.weights.items()}
        gradients = torch.autograd.grad(loss(leaves), list(leaves.values()))
        self.weights = {name: self.weights[name] - lr * g for name, g in zip(leaves, gradients, strict=True)}

    def apply_choices(self, recorded):
        if "subset" in self.names:
            self.weights = {
                name: torch.where(recorded[name] == first, first, self.weights[name])
                for name, first in self.first.items()
            }
        for weights in filter(None, [self.weights, self.average, *self.snapshots]):
            weights |= {name: weights[name] * (recorded[name] != 0) for name in self.layers}

    def move_average(self, fraction):
        self.average = {name: (self.average or self.first)[name].lerp(w, fraction) for name, w in self.weights.items()}

    def predict(self, x):
        run = partial(torch.func.functional_call, self.module.eval(), args=(x,))
        return torch.stack([run(each).softmax(-1) for each in self.snapshots or [self.average or self.weights]]).mean(0)


def _average_members(members, before):
    for name in members[0].weights:
        is_layer = name in members[0].layers
        stored = torch.stack([(each[name] != 0) | (not is_layer) for each in before])
        mean = (torch.stack([each.weights[name] for each in members]) * stored).sum(0) / stored.sum(0).clamp(min=1)
        for member, own in zip(members, stored, strict=True):
            member.weights[name] = torch.where(own, mean, member.weights[name])


def replay(names, dls, recording, loss_func):
    """The members after the recorded steps, four to an epoch."""
    members = [PlainModel(names, dls, weights) for weights in recording.first]
    for step, (x, y, lr, stepped, settled) in enumerate(recording.steps, 1):
        for member, own in zip(members, stepped, strict=True):
            member.step(x, y, lr, loss_func)
            member.apply_choices(own)
        if "averaging" in names and step % 3 == 0:
            _average_members(members, stepped)
        for member, own in zip(members, settled, strict=True):
            member.apply_choices(own)
            if "ema" in names:
                member.move_average(1 - DECAY)
            if "swa" in names and step % 4 == 0 and step > 4:
                member.averaged_epochs += 1
                member.move_average(1 / member.averaged_epochs)
            if "fge" in names and step % 4 == 2:
                member.snapshots.append(dict(member.weights))
    return members
