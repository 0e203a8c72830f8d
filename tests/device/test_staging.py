import time

import pytest
import torch
from batches import assert_arrived, make, placed

import torchferry as ferry


def test_an_upload_streams_through_less_staging_than_it_needs(machine, device, small_staging):
    values = make()
    with machine.slow_link(may_wait=True):
        moved = ferry.to(values, device)
    assert 0 < ferry.stats().staging_bytes <= small_staging // 2
    assert_arrived(moved, values, device)


@pytest.mark.parametrize("download", [ferry.to, lambda *args: ferry.to_async(*args).result()], ids=["to", "to_async"])
def test_a_download_streams_through_less_staging_than_it_needs(machine, device, small_staging, download):
    values = make()
    assert_arrived(download(placed(values, device), "cpu"), values, "cpu")
    assert 0 < ferry.stats().staging_bytes <= small_staging // 2


def test_small_uploads_behind_compute_leave_staging_for_later_ones(machine, device, small_staging):
    """Note [Staging behind compute]."""
    values = [torch.rand(5000) for _ in range(40)]

    def one_by_one():
        return [ferry.to(tensor, device) for tensor in values]

    machine.warm_up(one_by_one)
    with machine.busy():
        moved = one_by_one()
    assert_arrived(moved, values, device)


def test_pending_downloads_leave_staging_for_uploads(machine, device, small_staging):
    down, up = make(), make("large")
    resident = placed(down, device)
    machine.warm_up(lambda: (ferry.to_async(resident, "cpu").result(), ferry.to(up, device)))
    with machine.busy():
        transfer = ferry.to_async(resident, "cpu")
        time.sleep(0.05)  # for the worker to take what it will
        moved = ferry.to(up, device)
    assert_arrived(moved, up, device)
    assert_arrived(transfer.result(), down, "cpu")


def test_staging_comes_back_though_nobody_takes_the_results(device, small_staging):
    batches = [make() for _ in range(3)]
    ups = [ferry.to_async(values, device) for values in batches]
    downs = [ferry.to_async(placed(values, device), "cpu") for values in batches]
    for up, down, values in reversed(list(zip(ups, downs, batches, strict=True))):
        assert_arrived(up.result(), values, device)
        assert_arrived(down.result(timeout=30), values, "cpu")
