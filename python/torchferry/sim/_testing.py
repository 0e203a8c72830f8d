"""Controls for the project's own tests. They are not part of the public interface."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from torchferry import _sim
from torchferry._sim import Fault as Fault
from torchferry.sim._device_module import Device, _index


@contextlib.contextmanager
def busy(device: Device = None, may_wait: bool = False) -> Iterator[None]:
    """Keeps the device's current stream busy, as a long kernel would, and fails if the block waits for it.

    Another thread that waits for the stream blocks until the block ends, or for five seconds at most.
    """
    stream = torch.accelerator.current_stream(_index(device))
    hold = _sim.hold(stream.device_index, stream.stream_id)
    try:
        yield
    finally:
        still_busy = _sim.release(hold)
    if not (still_busy or may_wait):
        raise AssertionError("the host waited for work that was queued earlier")


@contextlib.contextmanager
def failing(fault: Fault, nth: int = 1) -> Iterator[Callable[[], bool]]:
    """Makes the `nth` such call in the block raise. Yields a function that tells whether it has, also afterwards."""
    fired = False
    _sim.inject_fault(fault, nth)
    try:
        yield lambda: fired or _sim.fault_fired(fault)
    finally:
        fired = _sim.fault_fired(fault)
        _sim.inject_fault(fault, 0)
