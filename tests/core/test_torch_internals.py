import importlib.util

import pytest
import torch
from torch import nn

from fastsparana.core import torch_internals


@pytest.fixture
def unread():
    "A copy of the module from which nothing has been read."
    module = importlib.util.module_from_spec(torch_internals.__spec__)
    torch_internals.__spec__.loader.exec_module(module)
    return module


def test_this_torch_has_every_name_and_reading_draws_no_random_number(unread):
    names = [name for table in unread._OBJECTS.values() for name in table]
    names += [name for _, table in unread._ATTRIBUTES.values() for name in table]
    assert len(set(names)) == len(names)
    state = torch.get_rng_state()
    for name in names:
        assert name not in vars(unread)
        assert getattr(unread, name) is vars(unread)[name]
    assert torch.equal(state, torch.get_rng_state())


def test_a_missing_name_breaks_one_feature_and_names_it(unread, monkeypatch):
    monkeypatch.delattr(torch, "_fused_adamw_")
    with pytest.raises(RuntimeError, match=r"`torch\._fused_adamw_` for training an ensemble"):
        unread.fused_adamw_()
    assert unread.tree_leaves([1, (2,)]) == [1, 2]
    assert not hasattr(unread, "no_such_name")


def test_a_first_read_can_be_compiled(unread):
    layer = nn.Linear(2, 2)

    def function(x):
        return x if unread.functorch_transforms_active() else x + unread.parameter_table(layer)["bias"]

    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(2)), layer.bias)
