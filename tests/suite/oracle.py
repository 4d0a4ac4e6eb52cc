"""Plain torch that repeats a recorded run: separate dense models, recursion for trees, and masks and averages by hand.

Which weights to prune, grow or train is read from the run, and each plug-in's own tests check those choices.
Everything that follows from them is computed here.
"""

from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastsparana.all as fs
from fastsparana.core.learner.dispatch import ScopedCallback
from fastsparana.ensemble.engine.batches import MemberBatch
from tests.suite import techniques
from tests.suite.techniques import (
    DECAY,
    KEPT_FRAMES,
    PRUNED,
    RATE,
    SPARSE,
    SPARSITY,
    SUBSET,
    TEACHERS_SHARE,
    TEMPERATURE,
)


def smooth_dropout(x, p=0.5, training=True, inplace=False):
    """Stands in for `F.dropout`: its mask depends on the values alone, whatever their batching or storage."""
    return x * (1 - p * torch.cos(3 * x.detach())) if training else x


def on_cpu(tensor):
    return tensor.detach().as_subclass(torch.Tensor).to("cpu", copy=True)


def dense_weights(model):
    """For each member, its parameters in dense form, by name."""
    is_ensemble, tensors = isinstance(model, fs.DataParallelEnsembleModule), {}
    for name, module in (model.stacked if is_ensemble else model).named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            key, parameter = ("weight", module.weight + 0) if key == "values" else (key, parameter)
            tensors[f"{name}.{key}"] = on_cpu(parameter) if is_ensemble else [on_cpu(parameter)]
    return [dict(zip(tensors, member, strict=True)) for member in zip(*tensors.values(), strict=True)]


def layer_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]


class RecursiveNetwork(nn.Module):
    """The RvNN of `techniques.tree_model`, from its formula. It reads only the words, labels and children of trees."""

    def __init__(self, words):
        super().__init__()
        self.rows = {word: row for row, word in enumerate(words)}
        self.embedding = nn.Embedding(len(self.rows), 6)
        self.cell = nn.ModuleDict({"project": nn.Linear(6, 8), "compose": nn.Linear(16, 8)})
        self.head = nn.Linear(8, 10)

    def state(self, node, nodes):
        if node.children:
            state = self.cell.compose(torch.cat([self.state(each, nodes) for each in node.children])).tanh()
        else:
            state = self.cell.project(self.embedding(torch.tensor(self.rows.get(node.word.lower(), 0))))
        nodes.append((state, -100 if node.label is None else int(node.label)))
        return state

    def forward(self, trees):
        """The roots' logits, those of all nodes, and the loss."""
        nodes = []
        roots = torch.stack([self.state(tree, nodes) for tree in trees])
        states, labels = zip(*nodes, strict=True)
        logits = self.head(torch.stack(states))
        return self.head(roots), logits, F.cross_entropy(logits, torch.tensor(labels), reduction="sum") / len(trees)


def plain_batch(x, y):
    return (on_cpu(x), on_cpu(y)) if torch.is_tensor(x) else (list(x.trees), None)


def batch_of_each(x, y):
    """For each of two members."""
    if isinstance(x, MemberBatch):
        return [plain_batch(x[:, i], y[:, i]) for i in range(2)]
    return [plain_batch(each, None) for each in x] if isinstance(x, tuple) else [plain_batch(x, y)] * 2


class Recording(ScopedCallback):
    """Each training batch, with the weights after its step and again after any pruning or rewiring."""

    order = -1000

    def __init__(self):
        self.steps, self.first = [], None

    def before_step(self):
        self.first = self.first or dense_weights(self.model)
        self.batch = batch_of_each(self.x, self.y), self.opt.hypers[-1]["lr"]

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


def logits_in(output, at=0):
    return output[at] if isinstance(output, tuple) else output


class PlainModel:
    def __init__(self, names, dls, weights):
        self.names, self.first, self.weights = names, weights, deepcopy(weights)
        self.module = RecursiveNetwork(dls.word_vocab) if "trees" in names else techniques.ClipModel()
        self.layers = [f"{name}.weight" for name in layer_names(self.module)]
        self.teacher = deepcopy(self.module).eval()
        modelfn = partial(techniques.tree_model, dls) if "trees" in names else techniques.ClipModel
        self.teacher.load_state_dict(dense_weights(techniques.teacher_of(modelfn))[0])
        self.average, self.averaged_epochs, self.snapshots = None, 0, []
        # In both models every linear layer but the first reads a hidden activation.
        for name in layer_names(self.module)[1:]:
            for technique, hook in (("dropout", _drop_input), ("backdrop", _drop_gradient)):
                if technique in names:
                    self.module.get_submodule(name).register_forward_pre_hook(hook, prepend=True)
        if "sbp" in names:
            self.module.encoder.register_forward_hook(_detach_dropped_frames)

    def step(self, x, y, lr):
        def loss(weights):
            if "dropconnect" in self.names:
                weights = weights | {name: smooth_dropout(weights[name], RATE) for name in self.layers}
                for name in weights.keys() & {"embedding.weight"}:  # whose mask is drawn on ones
                    weights[name] = weights[name] * smooth_dropout(torch.ones(()), RATE)
            output = torch.func.functional_call(self.module.train(), weights, (x,))
            logits, own = output[1:] if y is None else (output, F.cross_entropy(output, y))
            if "distill" not in self.names:
                return own
            pair = [F.log_softmax(each / TEMPERATURE, 1) for each in (logits, logits_in(self.teacher(x), 1).detach())]
            return own.lerp(TEMPERATURE**2 * F.kl_div(*pair, reduction="batchmean", log_target=True), TEACHERS_SHARE)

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
        return torch.stack(
            [logits_in(run(each)).softmax(-1) for each in self.snapshots or [self.average or self.weights]]
        ).mean(0)


def _average_members(members, before):
    for name in members[0].weights:
        is_layer = name in members[0].layers
        stored = torch.stack([(each[name] != 0) | (not is_layer) for each in before])
        mean = (torch.stack([each.weights[name] for each in members]) * stored).sum(0) / stored.sum(0).clamp(min=1)
        for member, own in zip(members, stored, strict=True):
            member.weights[name] = torch.where(own, mean, member.weights[name])


def replay(names, dls, recording):
    """The members after the recorded steps, four to an epoch."""
    members = [PlainModel(names, dls, weights) for weights in recording.first]
    # Members that are averaged, or share snapshots, stop together.
    stops = "stopping" in names and not {"averaging", "fge"} & set(names)
    last_step = 16 if "prune" in names else 8  # No member stops before pruning has ended.
    for step, (batches, lr, stepped, settled) in enumerate(recording.steps, 1):
        running = slice(1 if stops and step > last_step else 0, len(members))
        for member, batch, own in zip(members[running], batches[running], stepped[running], strict=True):
            member.step(*batch, lr)
            member.apply_choices(own)
        if "averaging" in names and step % 3 == 0:
            _average_members(members, stepped)
        for member, own in zip(members[running], settled[running], strict=True):
            member.apply_choices(own)
            if "ema" in names:
                member.move_average(1 - min(DECAY, (1 + step) / (10 + step)))
            if "swa" in names and step % 4 == 0 and step > 4:
                member.averaged_epochs += 1
                member.move_average(1 / member.averaged_epochs)
            if "fge" in names and step % 4 == 2:
                member.snapshots.append(dict(member.weights))
    return members


def _share(layers, chosen):
    return torch.cat([chosen(name).flatten() for name in layers]).float().mean().item()


def train_and_compare(names, monkeypatch, device=None):
    """Train with the techniques in `names`, check weights and predictions, and return the Learner and the latter."""
    monkeypatch.setattr(F, "dropout", smooth_dropout)
    learn = techniques.build(*names, device=device, sbp=partial(fs.SBPCallback, 0.5, sampler=techniques.fixed_frames))
    recording = Recording()
    learn.fit(4, cbs=recording)

    members, final = replay(names, learn.dls, recording), dense_weights(learn.model)
    torch.testing.assert_close(final, [each.average or each.weights for each in members], rtol=1e-4, atol=1e-5)
    x, _ = plain_batch(*learn.dls.valid.one_batch())
    expected = torch.stack([each.predict(x) for each in members]).mean(0)
    torch.testing.assert_close(on_cpu(learn.get_preds()[0]), expected, rtol=1e-4, atol=1e-5)

    if "folds" in names:
        items = [{str(item) for step in recording.steps for item in step[0][i][0]} for i in range(2)]
        assert len(items[0]) == len(items[1]) == len(items[0] | items[1]) / 2 == len(learn.dls.train.dataset) / 2

    # The oracle follows the run's masks, so check that there were masks to follow.
    layers, first, last = members[0].layers, recording.first[0], recording.steps[-1][-1][0]
    zeros = PRUNED if "prune" in names else SPARSITY if SPARSE & set(names) else 0
    assert _share(layers, lambda name: final[0][name] == 0) == pytest.approx(zeros, abs=0.02)
    grown = any(((first[name] == 0) & (step[-1][0][name] != 0)).any() for name in layers for step in recording.steps)
    assert grown == bool({"rigl", "set"} & set(names))
    if "subset" in names:
        assert 0 < _share(layers, lambda name: (first[name] != last[name]) & (last[name] != 0)) <= SUBSET + 0.01
    return learn, expected
