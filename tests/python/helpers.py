"""Helpers that several test files share."""

import contextlib
import gc
import subprocess
import sys
import textwrap
import time

import torch

import torchferry as ferry

TYPE = ferry._sim.device_type()  # "sim", or "cuda" under --cuda
MODULE = torch.get_device_module(TYPE)
DEVICE = torch.device(TYPE, 1)
LARGE = 300_000  # float32 elements, past the size that is coalesced


def numbers(count=6, first=1):
    return torch.arange(first, first + count, dtype=torch.float32)


def mixed(seed):
    """Small tensors of three dtypes, and a large one."""
    return {
        "boxes": [numbers(4 * n, seed).view(n, 4) for n in range(4)],
        "labels": torch.arange(seed, seed + 5),
        "mask": numbers(7, seed) % 2 == 0,
        "image": numbers(LARGE, seed),
    }


def tensors_in(batch):
    return torch.utils._pytree.tree_leaves(batch)


def assert_holds(batch, seed, device=None):
    for got, wanted in zip(tensors_in(batch), tensors_in(mixed(seed)), strict=True):
        assert device is None or got.device == torch.device(device)
        assert torch.equal(got.cpu(), wanted)


def refilled(count):
    """Yields one batch again and again with new values."""
    batch = mixed(0)
    for seed in range(count):
        torch._foreach_copy_(tensors_in(batch), tensors_in(mixed(seed)))
        yield batch


@contextlib.contextmanager
def counted():
    """Yields a dict that holds, after the block, how far each of the simulator's counters moved."""
    moved, before = {}, ferry.sim.counters()
    yield moved
    moved.update({name: value - before[name] for name, value in ferry.sim.counters().items()})


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def allocated():
    gc.collect(1)
    return MODULE.memory_allocated(DEVICE)


def run_script(source, *arguments, timeout=200):
    """Runs `source` in a new process that has four simulated devices."""
    prelude = "import os, sys, time, threading, torch\nimport torchferry as ferry\n"
    prelude += "ferry.sim.enable(devices=4)\n" if TYPE == "sim" else ""
    command = [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


class PassesAttributesOn(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            vars(result).update(vars(args[0]))
        return result
