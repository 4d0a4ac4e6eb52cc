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


def test_nesting_and_other_devices_are_refused():
    with pytest.raises(RuntimeError, match="inside a profile"):
        peak_memory(lambda: peak_memory(list))
    with pytest.raises(ValueError, match="not on meta"):
        peak_memory(list, "meta")


def test_nothing_is_printed(capfd):
    earlier = [block(1)]
    peak_memory(earlier.clear)
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda():
    assert peak_memory(lambda: torch.empty(2**20, device="cuda"), "cuda") == 4 * 2**20


def test_releasing_an_older_block_hides_nothing():
    older = []
    peak_memory(lambda: older.append(block(5)))
    assert peak_memory(lambda: (older.clear(), block(2))) == 2 * MB
