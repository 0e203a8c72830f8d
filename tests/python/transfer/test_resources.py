"""What a transfer takes of the machine, and what it does where memory or processors are short."""

import os
import time
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, LARGE, numbers, run_script

import torchferry as ferry
from torchferry.sim._testing import busy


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
