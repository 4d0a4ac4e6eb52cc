"""The all-or-nothing edit."""

from contextlib import suppress
from copy import deepcopy

import pytest
import torch
from fastai.optimizer import Adam, Lookahead
from torch import nn
from torch.testing import assert_close

from fastsparana.core.edits import Edit, rebind
from fastsparana.core.optimizer_state import map_state, shadows


def step(model, opt):
    model(torch.ones(2, 3)).square().sum().backward()
    opt.step()


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda each: Lookahead(Adam(each, 0.1), k=2)])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_training_goes_on_as_if_a_failed_edit_had_not_begun(make, error):
    edited = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    plain = deepcopy(edited)
    opt, plain_opt = (make(list(each.parameters())) for each in (edited, plain))
    step(edited, opt), step(plain, plain_opt)
    weight = edited[0].weight
    with pytest.raises(error), Edit(edited, optimizers=[opt]) as edit:
        edit.write(weight, torch.zeros(4, 3))
        map_state(opt, weight, weight.shape, lambda tensor: tensor[:1])
        rebind(weight, torch.ones(1, 3))
        edit.write(weight, torch.zeros(1, 3))
        shadows(opt, "average")[0] = weight
        edited[1].__class__ = nn.ReLU
        del edited[2].weight
        edited.append(nn.Flatten(0))
        raise error
    step(edited, opt), step(plain, plain_opt)
    assert not shadows(opt, "average")
    assert_close(list(edited.parameters()), list(plain.parameters()), rtol=0, atol=0)
    assert edited[0].weight is weight


def test_a_finished_edit_stays_unless_it_is_undone():
    tensor, table = torch.zeros(2), {"a": [1], "b": {2}}
    with Edit(table) as edit:
        assert edit.write(tensor, torch.ones(2)).tolist() == [0, 0]
    with Edit(table) as edit:
        edit.write(tensor, torch.full((2,), 2.0))
        table["b"].add(table.pop("a").pop())
        edit.undo()
    assert (tensor.tolist(), list(table.items())) == ([1, 1], [("a", [1]), ("b", {2})])


def test_a_second_ctrl_c_does_not_stop_the_repair():
    class Impatient(dict):
        def keys(self):
            if self.pop("again", False):
                raise KeyboardInterrupt
            return super().keys()

    first, second = {"a": 1}, Impatient(b=1)
    with suppress(KeyboardInterrupt), Edit(first, second):
        first["a"] = second["b"] = second["again"] = 2
        raise KeyboardInterrupt
    assert (first, second) == ({"a": 1}, {"b": 1})


def test_a_parameter_takes_a_new_shape_under_a_live_graph():
    parameter = nn.Parameter(torch.ones(2))
    old_loss = parameter.sum()
    rebind(parameter, torch.ones(3))
    parameter.sum().backward()
    assert old_loss.requires_grad and parameter.grad.tolist() == [1, 1, 1]
