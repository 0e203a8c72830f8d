"""Turns the simulator on, and sets and reads its limits, counters and clock."""

import operator
import threading

import torch

from torchferry import _sim
from torchferry.sim import _device_module
from torchferry.sim._device_module import Device, _index

_enabling = threading.Lock()


def enable(devices: int = 2, *, memory: int | None = None) -> None:
    """Registers at least `devices` devices `sim:N` with torch, each with `memory` bytes if that is given.

    From then on sim is what `torch.accelerator` and `pin_memory` mean, for the life of the process. It may be
    called again, but devices can be added only before the first `backward()`.
    """
    memory = _checked_size("memory", memory)
    with _enabling:
        first = _sim.device_count() == 0
        _sim.enable(operator.index(devices))
        if first:
            torch.utils.rename_privateuse1_backend("sim")
            torch._register_device_module("sim", _device_module)
            torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
            if torch.distributed.is_available():  # a group that is bound to a device asks for that type's back end
                torch.distributed.Backend.backend_capability["gloo"].append("sim")
                torch.distributed.Backend.default_device_backend_map["sim"] = "gloo"
            torch.accelerator.current_device_index()  # Has torch call _lazy_init, which no use from C++ would.
    if memory is not None:
        set_memory_limit(memory)


def _checked_size(name: str, nbytes: int | None) -> int | None:
    if nbytes is not None and not 0 <= operator.index(nbytes) < 2**63:
        raise ValueError(f"{name} must be a number of bytes from 0 to 2**63 - 1, but is {nbytes}")
    return nbytes


def set_memory_limit(nbytes: int | None, device: Device = None) -> None:
    """Caps the memory of `device`, or of every device. `None` restores the default of 16 GiB.

    Past the cap an allocation releases the cache, tries again and then raises `torch.OutOfMemoryError`.
    """
    _sim.set_memory_limit(_checked_size("nbytes", nbytes), None if device is None else _index(device))


def set_pinned_limit(nbytes: int | None) -> None:
    """Caps pinned memory as `set_memory_limit` caps a device's. `None` lifts the cap."""
    _sim.set_pinned_limit(_checked_size("nbytes", nbytes))


def contexts() -> list[int]:
    """The devices on which CUDA would have created a context by now."""
    return _sim.contexts()


def counters() -> dict[str, int]:
    """Counts of copies, kernels, waits and allocations so far. `host_waits` is the calling thread's."""
    return _sim.counters()


def configure(
    *, bandwidth: float | None = None, latency: float | None = None, operator_cost: float | None = None
) -> dict[str, float]:
    """Sets what the virtual clock charges, and returns the earlier settings, which can be passed back.

    `bandwidth` is in bytes a second, `latency` in milliseconds a copy and `operator_cost` in milliseconds a kernel.
    """
    old = _sim.costs()
    _sim.configure(
        old[0] if bandwidth is None else bandwidth,
        old[1] if latency is None else latency,
        old[2] if operator_cost is None else operator_cost,
    )
    return {"bandwidth": old[0], "latency": old[1], "operator_cost": old[2]}


def work(ms: float, device: Device = None) -> None:
    """Queues a kernel of `ms` virtual milliseconds on the current stream of `device`. The host does not wait.

    With `device="cpu"` the calling thread spends that time itself.
    """
    if isinstance(device, str | torch.device) and torch.device(device).type == "cpu":
        _sim.work_on_host(ms)
    else:
        _sim.work(ms, _index(device))


def now() -> float:
    """The calling thread's virtual time in milliseconds. It advances when the thread waits for a device."""
    return _sim.now()
