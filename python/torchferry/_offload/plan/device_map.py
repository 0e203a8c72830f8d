"""Where each tensor of a model lives, and on which device it is used."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from torchferry import _C
from torchferry._C import Tier
from torchferry._support.arguments import Device


class Destination(NamedTuple):
    device: torch.device  # where a tensor is used
    tier: Tier  # only a tensor from a checkpoint can be on disk; any other is then on the host


class DeviceMap(NamedTuple):
    main_device: torch.device  # where streamed weights are used
    destinations: dict[str, Destination]  # by the name of a module or tensor; "" is the whole model
    is_mapped: bool  # by the device map of `dispatch`
    others: tuple[torch.device, ...] = ()  # from a list of devices

    def find(self, name: str) -> Destination | None:
        """The destination of the module or tensor `name`, or None if the map leaves it out."""
        while name and name not in self.destinations:
            name = name.rpartition(".")[0]
        return self.destinations.get(name)

    def find_first(self, names: list[str]) -> Destination | None:
        return next(filter(None, map(self.find, names)), None)


class ShownDeviceMap(dict[str, Any]):
    """A model's `hf_device_map`. It equals the user's map, but `values` names the devices on which the modules run.

    Libraries take "cpu" or "disk" there for a sign of accelerate's hooks, and PEFT then dispatches the model again.
    """

    def __init__(self, device_map: Mapping[str, Any]) -> None:
        super().__init__(device_map)
        self._main = next((target for target in device_map.values() if not _is_streamed(target)), "cpu")

    def values(self) -> list[Any]:  # type: ignore[override]
        return [self._main if _is_streamed(target) else target for target in super().values()]


def _is_streamed(target: Any) -> bool:
    return str(target) in ("cpu", "disk")


def _usable_device(device: Device) -> torch.device:
    resolved = _C.resolve(device)
    if resolved.type == "meta":
        raise ValueError("A model cannot run on meta, which holds no values.")
    return resolved


def single_device_map(devices: Any, has_host_budget: bool) -> DeviceMap:
    """The first of the devices runs the model."""
    listed = list(map(_usable_device, devices if isinstance(devices, list | tuple) else [devices]))
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"A list of devices must name at least one, and each only once, but is {devices!r}.")
    if len(listed) > 1 and torch.device("cpu") in listed:
        raise ValueError("A list of devices takes only accelerators. What they cannot hold stays on the host anyway.")
    destination = Destination(listed[0], Tier.HOST_OR_DISK if has_host_budget else Tier.DISK)
    return DeviceMap(listed[0], {"": destination}, is_mapped=False, others=tuple(listed[1:]))


def _parse_target(name: str, target: Any) -> torch.device | Tier:
    if target == "disk":
        return Tier.DISK
    try:
        device = _usable_device(target)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"device_map puts {name!r} on {target!r}: {error}") from error
    return Tier.HOST if device.type == "cpu" else device


def parse_device_map(
    model: nn.Module, device_map: Mapping[str, Any], has_checkpoint: bool, has_host_budget: bool
) -> DeviceMap:
    if not isinstance(device_map, Mapping):
        raise TypeError(
            f"device_map must map names to devices, but is {device_map!r}. "
            "accelerate.infer_auto_device_map makes such a map."
        )
    listings = (model.named_modules, model.named_parameters, model.named_buffers)
    names = {name for listing in listings for name, _ in listing(remove_duplicate=False)}
    targets = {name: _parse_target(name, target) for name, target in device_map.items()}
    main = next((target for target in targets.values() if isinstance(target, torch.device)), torch.device("cpu"))
    destinations = {}
    for name, target in targets.items():
        if name not in names:
            raise ValueError(f"device_map names {name!r}, which is no module or tensor of the model.")
        if target is Tier.DISK and not has_checkpoint:
            raise ValueError(f"device_map puts {name!r} on 'disk', which needs a checkpoint to read it from.")
        if target is Tier.HOST and has_host_budget:
            target = Tier.HOST_OR_DISK
        destinations[name] = Destination(main, target) if isinstance(target, Tier) else Destination(target, Tier.DEVICE)
    return DeviceMap(main, destinations, is_mapped=True)
