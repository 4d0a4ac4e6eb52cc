import torch


def test_reads_and_uploads_are_counted_and_launches_are_not(device, count_waits):
    x = torch.ones(3, device=device)
    assert count_waits(lambda: x * 2) == 0
    assert count_waits(lambda: x.sum().item()) == 1
    assert count_waits(lambda: torch.ones(3).to(device)) == 1
