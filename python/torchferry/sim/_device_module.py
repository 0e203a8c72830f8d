"""`torch.sim`: the part of `torch.cuda` that makes sense on the simulator, under the same names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchferry import _sim

Device = torch.device | str | int | None

# Activation checkpointing restores the generators only if this is set.
_initialized = True


def _index(device: Device) -> int:
    """The index of an existing sim device. With none given, the current one's."""
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got {device}")
        device = device.index
    if device is not None and not 0 <= device < 128:
        raise ValueError(f"{device} is not the index of a device")
    return _sim.checked_index(-1 if device is None else device)


def _device(device: Device) -> torch.device:
    return torch.device("sim", _index(device))


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    """Does nothing: `enable` has done it all."""


def _lazy_init() -> None:
    """Without this torch 2.10 never takes the device for initialized, and skips `accelerator.synchronize`."""


def _is_in_bad_fork() -> bool:
    return _sim.in_bad_fork()


def device_count() -> int:
    return _sim.device_count()


def get_device_name(device: Device = None) -> str:
    return f"torchferry simulator {_index(device)}"


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported() -> bool:
    return True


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


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(_index(device))


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Stream:
        arguments: dict[str, Any] = identity or {"device": _device(device), "priority": priority}
        return super().__new__(cls, **arguments)


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Event:
        return super().__new__(cls, "sim", enable_timing=enable_timing, blocking=blocking)


def _stream(index: int, stream_id: int) -> Stream:
    device_type = int(torch._C._autograd.DeviceType.PrivateUse1.value)
    return Stream(stream_id=stream_id, device_index=index, device_type=device_type)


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


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(_index(device))


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(_index(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(_index(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(_index(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(_index(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_index(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    return _sim.memory_info(_index(device))


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def _generator(device: Device = None) -> torch.Generator:
    return _sim.default_generator(_index(device))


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
