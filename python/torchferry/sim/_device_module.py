"""`torch.sim`: the part of `torch.cuda` that makes sense on the simulator, under the same names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from torchferry import _sim
from torchferry._adapters.torch.simulator import custom_device_type

Device = torch.device | str | int | None
_Result = TypeVar("_Result")

# Activation checkpointing restores the generators only if this is set.
_initialized = True


def _index(device: Device) -> int:
    """The index of an existing simulated device. With none given, the current one's."""
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != _sim.device_type():
            raise ValueError(f"Expected a {_sim.device_type()} device, but got {device}")
        device = device.index
    if device is not None and not 0 <= device < 128:
        raise ValueError(f"{device} is not the index of a device")
    return _sim.checked_index(-1 if device is None else device)


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available
_is_in_bad_fork = _sim.in_bad_fork
device_count = _sim.device_count


def init() -> None:
    """Does nothing: `enable` has done it all."""


def _lazy_init() -> None:
    """Without this function, torch 2.10 considers the device uninitialized and skips `accelerator.synchronize`."""


def get_device_name(device: Device = None) -> str:
    return f"torchferry simulator {_index(device)}"


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def current_device() -> int:
    return _index(None)


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(_index(device))


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    """Makes `device` current for the block. `None` and negative indices leave the current one."""
    previous = current_device()
    if device is not None and not (isinstance(device, int) and device < 0):
        set_device(device)
    try:
        yield
    finally:
        _sim.restore_device(previous)


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Stream:
        arguments: dict[str, Any] = identity or {"device": torch.device("sim", _index(device)), "priority": priority}
        return super().__new__(cls, **arguments)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "sim"


class Event(torch.Event, metaclass=_EventType):
    """Makes a plain `torch.Event`, because `elapsed_time` refuses an instance of a subclass."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Any:
        return torch.Event("sim", enable_timing=enable_timing, blocking=blocking)


def _stream(index: int, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=index, device_type=custom_device_type())


def current_stream(device: Device = None) -> Stream:
    index = _index(device)
    return _stream(index, torch.accelerator.current_stream(index).stream_id)


def default_stream(device: Device = None) -> Stream:
    return _stream(_index(device), 0)


def set_stream(stream: torch.Stream) -> None:
    set_device(stream.device)
    _sim.exchange_stream(stream.device_index, stream.stream_id)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    """Makes `stream` and its device current for the block."""
    if stream is None:
        yield
        return
    with device(stream.device):
        previous = _sim.exchange_stream(stream.device_index, stream.stream_id)
        try:
            yield
        finally:
            _sim.exchange_stream(stream.device_index, previous)


def _per_device(function: Callable[[int], _Result]) -> Callable[..., _Result]:
    """Makes a function of a device's index take any name of a sim device, by default the current one."""
    return lambda device=None: function(_index(device))


synchronize = _per_device(torch.accelerator.synchronize)
memory_stats = _per_device(torch.accelerator.memory_stats)
memory_allocated = _per_device(torch.accelerator.memory_allocated)
max_memory_allocated = _per_device(torch.accelerator.max_memory_allocated)
memory_reserved = _per_device(torch.accelerator.memory_reserved)
max_memory_reserved = _per_device(torch.accelerator.max_memory_reserved)
reset_peak_memory_stats = _per_device(torch.accelerator.reset_peak_memory_stats)
mem_get_info = _per_device(_sim.memory_info)
empty_cache = torch.accelerator.empty_cache
_generator = _per_device(_sim.default_generator)


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
