import concurrent.futures
import threading
import weakref

import pytest
import torch
from helpers import DEVICE, LARGE, allocated, assert_holds, eventually, mixed, numbers, tensors_in

import torchferry as ferry
from torchferry.sim._testing import busy


def test_a_download_is_out_of_reach_until_the_device_gets_to_it():
    resident = ferry.to(mixed(1), DEVICE)
    with busy(DEVICE):
        transfer = ferry.to_async(resident, "cpu")
        torch._foreach_zero_(tensors_in(resident))
        assert not transfer.done()
        with pytest.raises(TimeoutError):
            transfer.result(timeout=0.01)
    assert_holds(transfer.result(timeout=float("inf")), 1, "cpu")
    assert transfer.done() and transfer.result(timeout=0) is transfer.result()


def test_neither_sources_nor_snapshots_wait_for_result():
    before = allocated()
    resident = ferry.to(mixed(1), DEVICE)
    source = weakref.ref(resident["image"])
    transfer = ferry.to_async(resident, "cpu")
    del resident
    assert source() is None
    eventually(transfer.done)
    assert allocated() == before
    assert_holds(transfer.result(), 1)


def test_dropping_an_unfinished_transfer_frees_all():
    before = allocated()
    with busy(DEVICE):
        for _ in range(3):
            ferry.to_async(ferry.to(mixed(0), DEVICE), "cpu")
            ferry.to_async(mixed(0), DEVICE)
    eventually(lambda: allocated() == before)


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
def test_a_full_device_downloads_at_once(dtype):
    resident = ferry.to([numbers(LARGE), numbers(), numbers(9)], "sim:3")
    ferry.sim.set_memory_limit(0, "sim:3")
    try:
        torch.sim.empty_cache()
        transfer = ferry.to_async(resident, "cpu", dtype=dtype)
    finally:
        ferry.sim.set_memory_limit(None, "sim:3")
    assert transfer.done()
    assert all(
        torch.equal(got, source.cpu().to(dtype)) for got, source in zip(transfer.result(), resident, strict=True)
    )


def test_the_shape_and_the_containers_are_those_of_the_call():
    batch = [numbers(), numbers(4)]
    transfer = ferry.to_async(batch, DEVICE)
    batch.pop().resize_(2, 1)
    assert [tensor.tolist() for tensor in transfer.result()] == [numbers().tolist(), numbers(4).tolist()]


def test_own_to_runs_at_the_call_for_a_download_and_with_the_taker_for_an_upload():
    class Witness:
        def to(self, device):
            return threading.current_thread()

    transfers = [ferry.to_async(Witness(), device) for device in ("cpu", DEVICE)]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        down, up = pool.map(ferry.Transfer.result, transfers)
    assert down is threading.current_thread() and up is not down


def test_many_threads_get_one_result():
    transfer = ferry.to_async(ferry.to(mixed(2), DEVICE), "cpu")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ferry.Transfer.result, [transfer] * 8))
    assert all(result is results[0] for result in results)
    assert_holds(results[0], 2)


def test_each_stream_that_takes_the_result_is_ordered():
    batch = {**mixed(3), "image": mixed(3)["image"].to("sim:2")}
    transfer = ferry.to_async(batch, DEVICE)
    first, second = torch.sim.Stream(DEVICE), torch.sim.Stream(DEVICE)
    with torch.sim.stream(first), busy(DEVICE):
        transfer.result()  # its last kernel is queued behind the busy one
        with torch.sim.stream(second):
            transfer.result()
        assert not second.query()
    with torch.sim.stream(second):
        assert_holds(transfer.result(), 3, DEVICE)


def test_the_first_stream_that_takes_the_result_waits_for_copies_on_the_callers_stream():
    resident, taker = numbers().to("sim:2"), torch.sim.Stream(DEVICE)
    with busy(DEVICE):
        transfer = ferry.to_async(resident, DEVICE)
        with torch.sim.stream(taker):
            transfer.result()
        assert not taker.query()


def test_results_have_the_mode_of_the_call():
    with torch.inference_mode():
        transfers = [ferry.to_async(mixed(0), DEVICE), ferry.to_async(ferry.to(mixed(0), DEVICE), "cpu")]
    assert all(tensor.is_inference() for transfer in transfers for tensor in tensors_in(transfer.result()))
