from collections.abc import Sequence
from typing import Any

import torch

from torchferry import sim
from torchferry._adapters import lightning
from torchferry.sim import _device_module


def _refuse_fabric(accelerator: object) -> None:
    """Fabric would run on the CPU. It also names CUDA in its autocast and DDP, and has no hook to redirect them."""
    if isinstance(accelerator, SimAccelerator):
        raise TypeError(
            'SimAccelerator serves a Trainer, not Fabric. Use Fabric(accelerator="cuda"), and run the script with '
            "`python -m torchferry check --cuda script.py`."
        )


# The base is CUDAAccelerator because Lightning's automatic strategy silently runs any other kind on the CPU.
class SimAccelerator(lightning.joined_class("accelerators.CUDAAccelerator")):  # type: ignore[misc]
    """Runs a `Trainer` on the simulator, which it enables: `Trainer(accelerator=SimAccelerator(), devices=2)`.

    `devices` is a count or a list of indices, and one by default. Several devices train with DDP on gloo. A bad
    `devices`, or a strategy on another kind of device, raises ValueError. Fabric gets a TypeError.

    Examples:
        >>> import lightning, torchferry as ferry
        >>> lightning.Trainer(accelerator=ferry.lightning.SimAccelerator(), barebones=True).strategy.root_device
        device(type='sim', index=0)
    """

    def __init__(self) -> None:
        sim.enable(devices=1)
        lightning.check_fabrics_accelerator(_refuse_fabric)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a spawned process needs the simulator before it can unpickle a device

    def setup_device(self, device: torch.device) -> None:
        if device.type != "sim":
            raise ValueError(f"SimAccelerator needs a strategy on a sim device, but this one is on {device}.")
        sim.enable(devices=(device.index or 0) + 1)
        _device_module.set_device(device)

    def setup(self, trainer: Any) -> None:
        lightning.replace_cuda_by("sim", trainer)

    def teardown(self) -> None:
        _device_module.empty_cache()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return _device_module.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | Sequence[int]) -> list[int]:
        given = devices
        if isinstance(devices, str):
            numbers = [int(part) for part in devices.split(",") if part.strip()]
            devices = numbers[0] if len(numbers) == 1 and "," not in devices else numbers
        if devices == -1:
            devices = _device_module.device_count()
        indices = list(range(devices) if isinstance(devices, int) else devices)
        if not indices or min(indices) < 0 or len(set(indices)) < len(indices):
            raise ValueError(f"devices must be a positive count, -1 or a list of distinct indices, but is {given!r}.")
        return indices

    @staticmethod
    def get_parallel_devices(devices: Sequence[int]) -> list[torch.device]:
        sim.enable(devices=max(devices) + 1)
        return [torch.device("sim", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "sim"
