"""Turns the simulator on, and sets and reads its limits, counters and clock."""

import operator
import threading

import torch

from torchferry import _sim
from torchferry._adapters import accelerate
from torchferry._adapters.torch.simulator import register_device_module
from torchferry.sim import _device_module
from torchferry.sim._device_module import Device, _index

_enabling = threading.Lock()


def enable(devices: int = 2, *, memory: int | None = None) -> None:
    """Registers at least `devices` devices `sim:N` with torch, each with `memory` bytes if that is given.

    From then on `torch.accelerator` and `pin_memory` mean sim. Raises `ValueError` for more than 16 devices, and
    `RuntimeError` if another custom back end is registered or if it would add a device after the first `backward()`.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.sim.enable(devices=2)
        >>> torch.ones(2, device="sim:1")
        tensor([1., 1.], device='sim:1')
    """
    memory = _checked_size("memory", memory)
    with _enabling:
        first = _sim.device_count() == 0
        _sim.enable(operator.index(devices))
        if first:
            torch.utils.rename_privateuse1_backend("sim")
            register_device_module("sim", _device_module)
            torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
            if torch.distributed.is_available():  # Lets init_process_group(device_id=...) find gloo for sim.
                torch.distributed.Backend.backend_capability["gloo"].append("sim")
                torch.distributed.Backend.default_device_backend_map["sim"] = "gloo"
            torch.accelerator.current_device_index()  # Makes torch call _lazy_init, which use from C++ would not.
            accelerate.make_default_device("sim")
    if memory is not None:
        set_memory_limit(memory)


def _checked_size(name: str, nbytes: int | None) -> int | None:
    if nbytes is not None and not 0 <= operator.index(nbytes) < 2**63:
        raise ValueError(f"{name} must be a number of bytes from 0 to 2**63 - 1, but is {nbytes}")
    return nbytes


def set_memory_limit(nbytes: int | None, device: Device = None) -> None:
    """Caps the memory of `device`, or of every device. `None` restores the default of 16 GiB.

    Past the cap an allocation releases the cache, tries again and then raises `torch.OutOfMemoryError`.

    Examples:
        >>> import torchferry as ferry
        >>> ferry.sim.set_memory_limit(16 << 30, "sim:0")
    """
    _sim.set_memory_limit(_checked_size("nbytes", nbytes), None if device is None else _index(device))


def set_pinned_limit(nbytes: int | None) -> None:
    """Caps pinned memory as `set_memory_limit` caps a device's. `None` lifts the cap.

    Examples:
        >>> import torchferry as ferry
        >>> ferry.sim.set_pinned_limit(1 << 30)
        >>> ferry.sim.set_pinned_limit(None)
    """
    _sim.set_pinned_limit(_checked_size("nbytes", nbytes))


def contexts() -> list[int]:
    """Returns the indices of the devices on which CUDA would have created a context by now.

    Examples:
        >>> import torch, torchferry as ferry
        >>> batch = torch.ones(2, device="sim:1")
        >>> 1 in ferry.sim.contexts()
        True
    """
    return _sim.contexts()


def counters() -> dict[str, int]:
    """Returns the counts of copies, kernels, waits and allocations so far, for the whole process.

    - `h2d`, `d2h`, `d2d`: uploads, downloads and copies between two devices. A copy within a device is a kernel.
    - `bytes`: what those moved.
    - `pageable`, `side_copies`: those with pageable host memory, and those on another stream than the default one.
    - `kernels`: operators that compute. `_foreach_copy_` is one if each list has one dtype.
    - `host_waits`: blocking calls, by the calling thread alone.
    - `stream_waits`: waits of a stream for an event.
    - `set_device`: changes of a thread's device, other than by leaving a guard.
    - `device_allocs`, `pinned_allocs`: allocations that the cache could not serve.
    - `device_bytes`, `pinned_bytes`: memory held now, the cache included.

    Examples:
        >>> import torch, torchferry as ferry
        >>> before, moved = ferry.sim.counters(), ferry.to([torch.ones(2), torch.ones(3)], "sim")
        >>> ferry.sim.counters()["h2d"] - before["h2d"]
        1
    """
    return _sim.counters()


def configure(
    *, bandwidth: float | None = None, latency: float | None = None, operator_cost: float | None = None
) -> dict[str, float]:
    """Sets what the virtual clock charges, and returns the earlier settings, which can be passed back.

    `bandwidth` is in bytes per second, `latency` in ms per copy and `operator_cost` in ms per kernel.
    Raises `ValueError` for a negative cost or a bandwidth of zero.

    Examples:
        >>> import torchferry as ferry
        >>> ferry.sim.configure(**ferry.sim.configure(latency=2))["latency"]
        2.0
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

    With `device="cpu"` the calling thread spends that time itself. Raises `ValueError` if `ms` is negative.

    Examples:
        >>> import torchferry as ferry
        >>> start, _ = ferry.sim.now(), ferry.sim.work(3, "cpu")
        >>> round(ferry.sim.now() - start)
        3
    """
    if isinstance(device, str | torch.device) and torch.device(device).type == "cpu":
        _sim.work_on_host(ms)
    else:
        _sim.work(ms, _index(device))


def now() -> float:
    """Returns the calling thread's virtual time in milliseconds. It advances when the thread waits for a device.

    Examples:
        >>> import torch, torchferry as ferry
        >>> start = ferry.sim.now()
        >>> ferry.sim.work(5)
        >>> torch.accelerator.synchronize()
        >>> ferry.sim.now() - start >= 4.99
        True
    """
    return _sim.now()
