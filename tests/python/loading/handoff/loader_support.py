"""Datasets, and views of the shared memory, for the tests of the hand-off from loader workers."""

import contextlib
import multiprocessing
import os
import re
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry

LENT = 10_000  # float32 elements, past the size that is copied out of shared memory


class Filled(Dataset):
    """Sample `index` is a small tensor and one of `sizes[index]` elements, both filled with the index."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return torch.tensor(index), torch.full((self.sizes[index],), float(index))


def filled_loader(sizes, **options):
    return DataLoader(Filled(sizes), None, num_workers=1, collate_fn=ferry.collate(), **options)


def is_filled(tensor, index):
    return bool((tensor == index).all())


def through_worker(make):
    """What `make()` returns in a worker, as the loader's process receives it."""
    (batch,) = DataLoader([0], None, num_workers=1, collate_fn=ferry.collate(lambda _: make()), timeout=60)
    return batch


def end_workers():
    """After an error a loader's iterator is in a cycle, and collecting it would wait five seconds per worker."""
    for worker in multiprocessing.active_children():
        worker.terminate()
        worker.join()


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def workers_shared_bytes():
    """The memory of the segments that this process's children have open."""
    total = 0
    for worker in multiprocessing.active_children():
        for link in Path(f"/proc/{worker.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += link.stat().st_blocks * 512 if "torchferry" in os.readlink(link) else 0
    return total


def mapped_segments():
    """The resident bytes of each segment that this process has mapped."""
    found = re.findall(r"memfd:torchferry.*?^Rss:\s+(\d+)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return [int(kibibytes) << 10 for kibibytes in found]
