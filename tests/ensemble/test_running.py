"""Only some members compute or step."""

import pickle
from functools import partial

import pytest
import torch
from fastai.optimizer import SGD, Adam, Lamb, Optimizer, OptimWrapper, ranger
from torch.utils.flop_counter import FlopCounterMode

from fastsparana.ensemble.engine.batches import stack_members
from fastsparana.ensemble.module import DataParallelEnsembleModule
from fastsparana.ensemble.training.optimizer import Sweep, adamw_on_stacks, stepping_members
from tests.ensemble.support import MODELS, assert_same_weights, mlp


@pytest.mark.parametrize("own_batches", [False, True])
@pytest.mark.parametrize("backend", ["batched", "loop"])
@pytest.mark.parametrize("name", ["mlp", "tabular", "conv2d"])
def test_only_the_running_members_compute(name, backend, own_batches):
    torch.manual_seed(0)
    modelfn, inputs = MODELS[name]
    ensemble = DataParallelEnsembleModule(4, modelfn, backend)
    models = [ensemble.member_model(i) for i in range(4)]
    batches = [inputs(8) for _ in models] if own_batches else [inputs(8)] * 4
    xs = stack_members(batches) if own_batches else batches[0]
    ensemble.running = (3, 1)
    output = ensemble(*xs)
    output.square().sum().backward()
    for i in (1, 3):
        models[i](*batches[i]).square().sum().backward()
    for i, model in enumerate(models):
        assert_same_weights(ensemble.member_model(i), model)
        for stack, p in zip(ensemble.parameters(), model.parameters(), strict=True):
            expected = torch.zeros_like(p) if p.grad is None else p.grad
            torch.testing.assert_close(stack.grad[i], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(output[:, 0], output[:, 1])
    assert pickle.loads(pickle.dumps(ensemble)).running is None

    def flops(running):
        ensemble.running = running
        ensemble(*xs)  # The first call of a kind includes a trial pass.
        with FlopCounterMode(display=False) as counter:
            ensemble(*xs)
        return counter.get_total_flops()

    assert flops(None) == 2 * flops((0, 2)) > 0


def unbatched_step(p, **_):
    raise AssertionError("on_stacks should have run")


unbatched_step.on_stacks = adamw_on_stacks
OPTIMIZERS = {
    "adam": (Adam, Adam),
    "sgd": (partial(SGD, mom=0.9),) * 2,
    "lamb": (Lamb, Lamb),
    "lookahead": (ranger, ranger),
    "torch": (partial(OptimWrapper, opt=torch.optim.AdamW),) * 2,
    "on_stacks": (partial(Optimizer, cbs=[partial(unbatched_step, eps=1e-5)], mom=0.9, sqr_mom=0.99, wd=0.01), Adam),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_parts_of_one_optimizer_step_as_alone(name):
    torch.manual_seed(0)
    ours, plain = OPTIMIZERS[name]
    ensembles = [DataParallelEnsembleModule(n, mlp) for n in (2, 3)]
    sweeps, x = [Sweep(), Sweep([1, 0.5, 0.25])], torch.randn(8, 6)
    models = [[each.member_model(i) for i in range(each.world_size)] for each in ensembles]
    opts = [[plain(list(model.parameters()), lr=0.01) for model in part] for part in models]
    opt = ours([p for each in ensembles for p in each.parameters()], lr=0.01)
    for step in range(7):
        skipping = [(), (1,) if step > 2 else ()]
        sweeps[1].scales = [1, 0.5, 0.25 if step < 4 else 0.1]
        sum(each(x).square().sum() for each in ensembles).backward()
        with stepping_members(opt, zip([each.parameters() for each in ensembles], sweeps, skipping, strict=True)):
            opt.step()
        opt.zero_grad()
        for part, own_opts, sweep, skipped in zip(models, opts, sweeps, skipping, strict=True):
            for i in set(range(len(part))).difference(skipped):
                own_opts[i].set_hyper("lr", 0.01 * (sweep.scales[i] if sweep else 1))
                part[i](x).square().sum().backward()
                own_opts[i].step()
                own_opts[i].zero_grad()
    for ensemble, part in zip(ensembles, models, strict=True):
        for i, model in enumerate(part):
            assert_same_weights(ensemble.member_model(i), model)


@pytest.mark.parametrize(("votes", "temperature"), [((2, 0, 1), 1.0), (None, 1.3), (None, 1.0)])
def test_votes_and_temperature_follow_a_checkpoint(votes, temperature):
    saved, loaded = DataParallelEnsembleModule(3, mlp), DataParallelEnsembleModule(3, mlp)
    saved.votes, saved.temperature, loaded.votes, loaded.temperature = votes, temperature, (1, 1, 5), 2.0
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.votes, loaded.temperature) == (votes, temperature)
