"""Interrupts, calls from within calls, and a machine that is short of memory or processors."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from support import DEVICE, LARGE, assert_holds, mixed, numbers, run_script
from torch.utils._python_dispatch import TorchDispatchMode

import torchferry as ferry
from torchferry.sim._testing import busy


class Calls:
    """Runs `action` in the middle of the move that it is part of."""

    def __init__(self, action):
        self.action = action

    def __deepcopy__(self, memo):
        return self

    def to(self, device):
        self.action()


def test_a_transfer_survives_ctrl_c_in_its_result():
    actions = iter([lambda: signal.raise_signal(signal.SIGINT), lambda: None])
    earlier = []
    transfer = ferry.to_async([Calls(lambda: earlier.append(1)), Calls(lambda: next(actions)()), mixed(3)], DEVICE)
    with pytest.raises(KeyboardInterrupt):
        transfer.result()
    assert_holds(transfer.result()[2], 3, DEVICE)
    assert earlier == [1] and transfer.result() is transfer.result()


def test_a_transfer_survives_a_passing_lack_of_memory_and_a_change_of_stream():
    values = [numbers(LARGE, 1), *(numbers(5, seed).double() for seed in range(9))]
    transfer = ferry.to_async(values, DEVICE, dtype=torch.double)
    torch.sim.empty_cache()
    ferry.sim.set_memory_limit(torch.sim.memory_reserved(DEVICE) + (1 << 20), DEVICE)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            transfer.result()
    finally:
        ferry.sim.set_memory_limit(None, DEVICE)
    with ferry.sim.check(), torch.sim.stream(torch.sim.Stream(DEVICE)):
        assert all(torch.equal(got.cpu(), one.double()) for got, one in zip(transfer.result(), values, strict=True))


def test_calls_from_within_a_result_do_not_deadlock():
    def look():
        transfer.done()
        with pytest.raises(RuntimeError, match="making that result"):
            transfer.result()

    transfer = ferry.to_async([Calls(look), numbers()], DEVICE)
    assert torch.equal(transfer.result()[1].cpu(), numbers())


def test_a_source_that_asks_its_own_prefetcher_for_a_batch_gets_an_error():
    def source():
        with pytest.raises(RuntimeError, match="was fetching it"):
            next(batches)
        refused.append(True)
        yield numbers()

    refused, batches = [], iter(ferry.prefetch(source(), DEVICE, thread=False))
    list(batches)
    assert refused


def test_the_takers_modes_do_not_reach_the_engines_operators():
    class Refuses(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    transfer = ferry.to_async([numbers(), numbers(), numbers(LARGE)], DEVICE, dtype=torch.double)
    with torch.inference_mode(), Refuses():
        moved = transfer.result()
    assert not any(tensor.is_inference() for tensor in moved) and moved[2][-1] == LARGE


def test_a_put_within_a_put_is_accepted():
    written = []
    with ferry.Sink(lambda obj, name: written.append(name), depth=1) as sink:
        sink.put(Calls(lambda: sink.put(numbers(), "inner")), "outer")
    assert written == ["inner", "outer"]


def test_a_put_that_ctrl_c_interrupts_is_not_accepted():
    class Interrupts(list):
        pass

    # The signal is sent from C, so no Python code runs its handler before the engine looks.
    ferry.register(Interrupts, lambda _: (map(os.kill, [os.getpid()], [signal.SIGINT]), None), list)
    written = []
    with ferry.Sink(written.append) as sink, pytest.raises(KeyboardInterrupt):
        sink.put(Interrupts())
    assert written == []


def test_a_write_whose_body_would_not_run_is_refused():
    async def coroutine(obj):
        pass

    def generator(obj):
        yield

    for write in (coroutine, generator):
        with pytest.raises(TypeError, match="would not run"):
            ferry.Sink(write)
    with pytest.raises(TypeError, match="coroutine"), ferry.Sink(lambda obj: coroutine(obj)) as sink:
        sink.put(1)


@pytest.mark.subprocess
def test_late_puts_are_written():
    finished = run_script(
        """
        import multiprocessing

        def chain():
            last = ferry.Sink(lambda step: (time.sleep(0.05), print(step, flush=True)))
            first = ferry.Sink(lambda step: (time.sleep(0.02), last.put(step)))
            for step in range(3):
                first.put(step)

        child = multiprocessing.get_context("fork").Process(target=chain)
        child.start(), child.join()

        class Meter:
            def __del__(self, sink=ferry.Sink(print)):
                sink.put("at the very end")

        meter = Meter()
    """,
        timeout=100,
    )
    assert finished.stdout == "0\n1\n2\nat the very end\n", finished.stderr


@pytest.mark.parametrize("shape", [(1 << 31, 1 << 31), ((1 << 62) + 1,), (1 << 55,)])
@pytest.mark.parametrize(("source", "target"), [("cpu", DEVICE), (DEVICE, "cpu")])
def test_a_size_that_no_memory_holds_is_an_error(shape, source, target):
    with pytest.raises(RuntimeError, match=r"overflow|memory"):
        ferry.to([numbers().to(source), torch.zeros(1, device=source).expand(shape)], target)


@pytest.mark.subprocess
@pytest.mark.parametrize("mebibytes", [12, 3, 0])
def test_whatever_pinned_memory_is_left_everything_moves(mebibytes):
    finished = run_script(
        """
        limit = int(sys.argv[1]) << 20
        ferry.sim.set_pinned_limit(limit)
        values = [torch.rand(5_000_000), *torch.rand(40, 50_000)]
        written = []
        with ferry.Sink(written.append) as sink:
            for batch in ferry.prefetch([values] * 3, "sim:1"):
                sink.put(batch)
                written.append(ferry.to(ferry.to(ferry.to(batch, "cpu"), "sim:1"), "cpu"))
        assert len(written) == 6 and all(all(map(torch.equal, batch, values)) for batch in written)
        assert ferry.stats().staging_bytes <= limit
    """,
        mebibytes,
    )
    assert finished.returncode == 0 and "short of pinned memory" in finished.stderr, finished.stderr


def test_freed_download_memory_is_reused_and_a_kept_result_is_not():
    resident = numbers(LARGE).to(DEVICE)
    kept = ferry.to(resident, "cpu")
    address = ferry.to(resident + 1, "cpu").data_ptr()
    assert ferry.to(resident + 2, "cpu").data_ptr() == address != kept.data_ptr()
    assert torch.equal(kept, numbers(LARGE)) and kept.resize_(2 * LARGE)[LARGE - 1] == LARGE


def thread_status(name):
    tasks = [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text().strip() == name]
    return [(task / "status").read_text() for task in tasks]


def test_a_background_thread_that_waits_for_the_device_never_calls_the_spinning_wait():
    resident = numbers().to(DEVICE)
    with busy(DEVICE):
        transfer = ferry.to_async(resident, "cpu")
        before = thread_status("ferry-copy")
        time.sleep(0.05)
        assert thread_status("ferry-copy") != before  # it sleeps and wakes, which counts as a context switch
    assert torch.equal(transfer.result(), numbers())


@pytest.mark.subprocess
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
@pytest.mark.parametrize(("ranks", "is_parallel"), [(1, True), (4096, False)])
def test_copy_threads_follow_the_ranks_processors_and_not_torchs_threads(ranks, is_parallel, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    finished = run_script("""
        values = torch.rand(2000, 2001)
        threads = len(os.listdir("/proc/self/task"))
        for source, dtype in ((values, torch.half), (values[:, 1:].T, None), (values, None)):
            assert torch.equal(ferry.to(source, "sim:0", dtype=dtype).cpu(), source.to(dtype))
        print(len(os.listdir("/proc/self/task")) > threads)
    """)
    assert finished.stdout == f"{is_parallel}\n", finished.stderr
