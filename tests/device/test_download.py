import pytest
import torch
from batches import assert_arrived, assert_values, both_layouts, every_size, make, overwrite, placed

import torchferry as ferry


@every_size
@both_layouts
@pytest.mark.parametrize("non_blocking", [None, True, False])
def test_a_download_is_final_and_follows_queued_work(machine, device, kind, packed, non_blocking):
    values = make(kind)
    resident, newer = placed(make(kind), device), placed(values, device)
    with machine.on_new_stream(), machine.busy(may_wait=True):
        overwrite(resident, newer)
        moved = ferry.to(resident, "cpu", packed=packed, non_blocking=non_blocking)
        assert_arrived(moved, values, "cpu")


@pytest.mark.parametrize("non_blocking", [None, True])
def test_the_plain_path_is_final_too(machine, device, non_blocking):
    values = make("large")
    resident = placed(values, device)
    resident[1].requires_grad_()
    with machine.busy(may_wait=True):
        moved = ferry.to(resident, "cpu", non_blocking=non_blocking)
        assert_arrived(moved, values, "cpu")
    assert moved[1].grad_fn is not None


def test_a_download_does_not_wait_for_other_streams(machine, device):
    values = make()
    resident = placed(values, device)
    with machine.on_new_stream() as stream:
        machine.warm_up(lambda: ferry.to(resident, "cpu"))
    with machine.busy(), machine.on(stream):
        assert_arrived(ferry.to(resident, "cpu"), values, "cpu")


@pytest.mark.counts_memory
def test_a_full_device_can_still_be_emptied(machine, device):
    values = [torch.rand(200_000) for _ in range(5)]
    resident = placed(values, device)
    with machine.memory_left(0):
        assert_arrived(ferry.to(resident, "cpu"), values, "cpu")


def test_kept_results_survive_later_downloads(device):
    batches = [make() for _ in range(4)]
    kept = [ferry.to(placed(values, device), "cpu", packed=True) for values in batches]
    for moved, values in zip(kept, batches, strict=True):
        assert_values(moved, values)
