"""What can be seen only once in a process: contexts, fork, and enabling too late. Run by test_sim_process.py."""

import ctypes
import mmap
import os
import resource
import signal
import sys
import threading

import numpy
import pytest
import torch

from torchferry import sim


def in_child(action, status=0):
    if (pid := os.fork()) == 0:
        try:
            action()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status, action.__name__


def refuses_after_backward():
    torch.ones(1, requires_grad=True).backward()
    with pytest.raises(RuntimeError, match="after backward"):
        sim.enable()


def refuses_beside_another_back_end():
    torch.utils.rename_privateuse1_backend("npu")
    with pytest.raises(RuntimeError, match="'npu' has taken it"):
        sim.enable()


def works_if_forked_before_use():
    assert torch.ones(1, device="sim").item() == 1


def refuses_if_forked_after_use():
    torch.manual_seed(0)
    kept.clear()
    with pytest.raises(RuntimeError, match="forked"):
        torch.ones(1, device="sim")


with pytest.raises(RuntimeError, match="not enabled"):
    sim.counters()
in_child(refuses_after_backward)
in_child(refuses_beside_another_back_end)
sim.enable(devices=2)
sim.enable(devices=4)
in_child(works_if_forked_before_use)

assert sim.contexts() == []
weight = torch.nn.Linear(2, 2).to("sim:2")
weight(torch.ones(2).to("sim:2")).sum().backward()
with torch.sim.stream(torch.sim.Stream(2)):
    torch.ones(1).pin_memory()
assert sim.contexts() == [2], sim.contexts()
torch.sim.set_device(2)
pinner = threading.Thread(target=torch.ones(1).is_pinned)
pinner.start()
pinner.join()
assert sim.contexts() == [0, 2], sim.contexts()
with pytest.raises(RuntimeError, match="Cannot add sim devices"):
    sim.enable(devices=5)

kept = [torch.ones(1, device="sim"), torch.ones(1).pin_memory(), torch.sim.current_stream().record_event()]
in_child(refuses_if_forked_after_use)
with sim.check():
    protected = torch.ones(1, device="sim").to("cpu", non_blocking=True)
    in_child(protected.zero_)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    read_only = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ)
    address = numpy.frombuffer(read_only, numpy.uint8).ctypes.data
    in_child(lambda: ctypes.memset(address, 1, 1), status=-signal.SIGSEGV)
