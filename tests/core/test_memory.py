import pytest
import torch

from fastsparana.core.memory import peak_memory

MB = 1_000_000


def block(megabytes):
    return torch.empty(megabytes * MB, dtype=torch.uint8)


def test_peak_is_the_most_held_at_once_not_the_total():
    def work():
        held = block(3)
        for size in (2, 5, 1):
            block(size)
        return held

    assert peak_memory(work) == 8 * MB


def test_earlier_tensors_and_views_cost_nothing():
    earlier = block(4)
    assert peak_memory(lambda: earlier[::2].zero_()) == 0


def test_temporaries_of_the_backward_pass_count():
    weight = torch.ones(MB, requires_grad=True)
    weight.grad = torch.zeros(MB)
    loss = weight[:1].sum()
    assert peak_memory(loss.backward) == pytest.approx(4 * MB, abs=100)


def test_an_exception_passes_through_and_measuring_goes_on():
    with pytest.raises(ZeroDivisionError):
        peak_memory(lambda: 1 / 0)
    assert peak_memory(lambda: block(1)) == MB


def test_a_nested_call_gives_its_own_peak_and_spoils_nothing():
    def work():
        block(4)
        held = block(3)
        assert peak_memory(lambda: block(2)) == 2 * MB
        del held
        block(4)

    assert peak_memory(work) == 5 * MB


def test_a_profile_and_a_device_without_memory_are_refused():
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="inside a profile"):
        peak_memory(list)
    with pytest.raises(ValueError, match="not on meta"):
        peak_memory(list, "meta")


def test_nothing_is_printed(capfd):
    earlier = [block(1)]
    peak_memory(earlier.clear)
    assert capfd.readouterr() == ("", "")


def test_releasing_an_older_block_hides_nothing():
    older = []
    peak_memory(lambda: older.append(block(5)))
    assert peak_memory(lambda: (older.clear(), block(2))) == 2 * MB
