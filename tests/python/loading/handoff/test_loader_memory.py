"""Shared memory and descriptors stay bounded, and no batch is overwritten."""

import ctypes
import functools
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, eventually
from loader_support import (
    LENT,
    Filled,
    descriptors,
    filled_loader,
    is_filled,
    mapped_segments,
    through_worker,
    workers_shared_bytes,
)
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

import torchferry as ferry

MIB = 1 << 20


def test_dropped_batches_share_a_few_segments():
    batches = iter(filled_loader([MIB // 4] * 100))
    for index, (_, values) in enumerate(itertools.islice(batches, 90)):
        assert is_filled(values, index)
    assert 0 < len(mapped_segments()) <= 6 and workers_shared_bytes() <= 8 * MIB


def test_kept_batches_keep_their_values_and_hold_no_descriptor():
    batches = iter(filled_loader([LENT] * 200, timeout=60))
    (worker,) = multiprocessing.active_children()
    kept = list(itertools.islice(batches, 20))
    before = descriptors(), descriptors(worker.pid)
    kept += itertools.islice(batches, 170)
    assert descriptors() <= before[0] and descriptors(worker.pid) <= before[1] + 4
    kept += batches
    assert all(is_filled(values, index) for index, (_, values) in enumerate(kept))


def test_keeping_the_labels_holds_no_segment():
    labels = [label for label, _ in filled_loader([LENT] * 30)]
    eventually(lambda: not mapped_segments())
    assert torch.stack(labels).tolist() == list(range(30))


def test_keeping_one_large_tensor_frees_the_rest_of_its_batch():
    image, mask, depth = through_worker(lambda: [torch.ones(MIB), torch.ones(LENT), torch.ones(MIB)])
    assert image.sum() == depth.sum() == MIB
    del image
    eventually(lambda: sum(mapped_segments()) < 5 * MIB)
    del depth
    eventually(lambda: sum(mapped_segments()) < MIB)
    assert is_filled(mask, 1)


def test_memory_returns_after_a_batch_a_thousand_times_as_large():
    sizes = [LENT] * 3 + [1000 * LENT] + [LENT] * 40
    batches = iter(filled_loader(sizes))
    for index, (_, values) in enumerate(itertools.islice(batches, 40)):
        assert len(values) == sizes[index] and is_filled(values, index)
    assert workers_shared_bytes() < 4 * MIB
    eventually(lambda: sum(mapped_segments()) < 4 * MIB)


def test_what_the_collate_function_keeps_is_not_overwritten():
    history = []

    def with_history(samples):
        history.append(default_collate(samples)[1])
        return history[-1], history[len(history) // 2]

    loader = DataLoader(Filled([LENT] * 60), 1, num_workers=1, collate_fn=ferry.collate(with_history))
    for index, (newest, older) in enumerate(loader):
        assert is_filled(newest, index) and is_filled(older, (index + 1) // 2)


def test_a_collate_function_may_keep_a_copy_of_torchs_table():
    table = functools.cache(default_collate_fn_map.copy)
    collate_fn = ferry.collate(lambda samples: collate(samples, collate_fn_map=table()))
    batches = iter(DataLoader(Filled([MIB // 4] * 60), 1, num_workers=1, collate_fn=collate_fn))
    assert all(is_filled(values, index) for index, (_, values) in enumerate(itertools.islice(batches, 50)))
    assert workers_shared_bytes() <= 8 * MIB


@pytest.mark.parametrize("size", [100, LENT])
def test_a_numpy_view_stays_valid_when_its_tensor_is_shared_with_another_process(size):
    views = [(values.numpy(), values.share_memory_())[0] for _, values in filled_loader([size] * 20)]
    assert all(is_filled(view, index) for index, view in enumerate(views))


def test_a_large_tensor_that_is_shared_already_is_not_copied():
    table = torch.zeros(MIB).share_memory_()
    through_worker(lambda: table).fill_(1)
    assert is_filled(table, 1)


@pytest.mark.parametrize("rest_of_epoch", [20, 0])
def test_a_forked_child_keeps_a_batch_that_its_parent_drops(rest_of_epoch):
    batches = iter(filled_loader([LENT] * (2 + rest_of_epoch)))
    next(batches)
    _, values = next(batches)
    wait, go_on = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(0 if set(values.tolist()) == {1} else 1)
    del values
    assert sum(1 for _ in batches) == rest_of_epoch
    eventually(lambda: not mapped_segments())
    os.write(go_on, b"x")
    assert os.waitpid(child, 0)[1] == 0


def test_a_forked_child_that_drops_a_batch_leaves_its_parents_alone():
    batches = iter(filled_loader([LENT] * 20))
    next(batches)
    _, values = next(batches)
    if (child := os.fork()) == 0:
        del values
        os._exit(0)
    os.waitpid(child, 0)
    assert sum(1 for _ in batches) == 18 and is_filled(values, 1)


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_killed_worker_is_an_error_and_leaves_nothing(pin_memory):
    files, kept = set(os.listdir("/dev/shm")), []
    loader = DataLoader(Filled([LENT] * 1000), None, num_workers=1, pin_memory=pin_memory)
    with pytest.raises(RuntimeError, match=r"DataLoader worker|Pin memory thread"):
        for _, values in ferry.prefetch(loader, DEVICE):
            kept.append(values)
            if len(kept) == 3:
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
    assert all(is_filled(values, index) for index, values in enumerate(kept))
    assert set(os.listdir("/dev/shm")) <= files


def limit_address_space(_):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 512 * MIB, -1))


@pytest.mark.parametrize(("elements", "worker_init_fn"), [(1 << 42, None), (256 * MIB, limit_address_space)])
def test_running_out_of_memory_is_an_error_and_the_next_batch_is_right(elements, worker_init_fn):
    samples = [torch.zeros(1).expand(elements), torch.ones(LENT)]
    batches = iter(DataLoader(samples, 1, num_workers=1, collate_fn=ferry.collate(), worker_init_fn=worker_init_fn))
    with pytest.raises(torch.OutOfMemoryError, match=r"shared memory.*smaller batches"):
        next(batches)
    assert is_filled(next(batches), 1)


@pytest.mark.filterwarnings("ignore:The loader cannot open")
def test_a_worker_whose_descriptors_are_private_uses_torchs_way():
    def make_private(_):
        assert ctypes.CDLL(None).prctl(4, 0) == 0  # PR_SET_DUMPABLE, which a change of user also clears

    ((_, values),) = filled_loader([LENT], worker_init_fn=make_private)
    assert values.is_shared() and is_filled(values, 0)


def mapped_bytes():
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:torchferry" in line)
    return sum(int(end, 16) - int(begin, 16) for begin, end in (line.split()[0].split("-") for line in lines))


def test_kept_labels_hold_only_their_own_addresses():
    loader = DataLoader(range(20), None, num_workers=1, collate_fn=ferry.collate(image_and_label))
    labels = [label for _, label in loader]
    eventually(lambda: mapped_bytes() < 20 * MIB // 4)
    assert all(is_filled(label, index) for index, label in enumerate(labels))


def image_and_label(index):
    return torch.ones(MIB), torch.full((LENT,), float(index))


def test_a_tensor_that_lived_through_a_fork_is_freed_once_the_child_and_its_children_have_ended():
    # A worker's first batch may span segments. The next lies in one, which the label keeps mapped.
    image, label = list(DataLoader([0, 7], None, num_workers=1, collate_fn=ferry.collate(image_and_label)))[-1]
    assert image.sum() == MIB
    (wait, go_on), (result, report) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        if os.fork() == 0:
            os.close(go_on)
            os.read(wait, 1)
            os.write(report, b"\1" if image.numpy().all() else b"\0")
        os._exit(0)
    os.waitpid(child, 0)
    del image
    time.sleep(0.5)
    held = sum(mapped_segments())
    os.close(go_on)
    assert os.read(result, 1) == b"\1" and held >= 4 * MIB
    eventually(lambda: sum(mapped_segments()) < MIB)
    assert is_filled(label, 7)
    for descriptor in (wait, result, report):
        os.close(descriptor)


@pytest.mark.subprocess
def test_a_kept_label_holds_no_batch_where_a_part_of_a_file_cannot_be_freed(tmp_path):
    source = """
        #include <errno.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int madvise(void* at, size_t bytes, int advice) {
          return advice == 9 ? (errno = ENOSYS, -1) : syscall(SYS_madvise, at, bytes, advice);
        }"""
    library = tmp_path / "no_madv_remove.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    script = """if True:
        import time, torch, torchferry as ferry
        samples = [(torch.ones(1 << 20), torch.ones(10_000))] * 4
        torch.multiprocessing.set_start_method("fork")
        loader = torch.utils.data.DataLoader(samples, None, num_workers=1, collate_fn=ferry.collate())
        labels = [label for _, label in loader]
        while "memfd:torchferry" in open("/proc/self/maps").read():
            time.sleep(0.01)
        print(sum(label.sum().item() for label in labels))"""
    environment = os.environ | {"LD_PRELOAD": str(library)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=100) == b"40000.0\n"


@pytest.mark.parametrize("all_at_once", [False, True])
def test_what_a_collate_function_stacks_and_drops_takes_no_shared_memory(all_at_once):
    def pooled(clips):
        stacks = map(default_collate, clips)
        return default_collate([stack.mean(0) for stack in (list(stacks) if all_at_once else stacks)])

    batches = iter(DataLoader([[torch.ones(LENT)] * 50] * 64, 8, num_workers=1, collate_fn=ferry.collate(pooled)))
    assert all(is_filled(batch, 1) for batch in itertools.islice(batches, 5))
    assert workers_shared_bytes() < 4 * MIB
