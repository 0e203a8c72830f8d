"""Where each tensor of a model lives, and on which device it is used."""

import enum
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from torchferry import _C
from torchferry._arguments import Device


class Tier(enum.IntEnum):  # where a weight is kept between calls
    DEVICE = 0
    HOST = 1
    DISK = 2


class Home(NamedTuple):
    device: torch.device  # where a tensor is used
    tier: Tier


class Layout(Protocol):
    main_device: torch.device  # where streamed weights are used
    is_mapped: bool  # by the device map of `dispatch`

    def find(self, name: str) -> Home | None:
        """The home of the module or tensor `name`, or None if the layout leaves it out."""


def _usable_device(device: Device) -> torch.device:
    resolved = _C.resolve(device)
    if resolved.type == "meta":
        raise ValueError("A model cannot run on meta, which holds no values.")
    return resolved


class OffloadLayout:
    is_mapped = False

    def __init__(self, device: Device, from_disk: bool) -> None:
        self.main_device = _usable_device(device)
        self._home = Home(self.main_device, Tier.DISK if from_disk else Tier.HOST)

    def find(self, name: str) -> Home:
        return self._home


class MappedLayout:
    is_mapped = True

    def __init__(self, model: nn.Module, device_map: Mapping[str, Any], has_checkpoint: bool) -> None:
        if not isinstance(device_map, Mapping):
            raise TypeError(
                f"device_map must map names to devices, but is {device_map!r}. "
                "accelerate.infer_auto_device_map makes such a map."
            )
        known = itertools.chain(
            model.named_modules(remove_duplicate=False),
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
        names = {name for name, _ in known}
        targets = {name: self._parse(name, target) for name, target in device_map.items()}
        for name, target in targets.items():
            if name not in names:
                raise ValueError(f"device_map names {name!r}, which is no module or tensor of the model.")
            if target is Tier.DISK and not has_checkpoint:
                raise ValueError(f"device_map puts {name!r} on 'disk', which needs a checkpoint to read it from.")
        devices = (target for target in targets.values() if isinstance(target, torch.device))
        self.main_device = next(devices, torch.device("cpu"))
        self._homes = {
            name: Home(self.main_device, target) if isinstance(target, Tier) else Home(target, Tier.DEVICE)
            for name, target in targets.items()
        }

    @staticmethod
    def _parse(name: str, target: Any) -> torch.device | Tier:
        if target == "disk":
            return Tier.DISK
        try:
            device = _usable_device(target)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"device_map puts {name!r} on {target!r}: {error}") from error
        return Tier.HOST if device.type == "cpu" else device

    def find(self, name: str) -> Home | None:
        while name and name not in self._homes:
            name = name.rpartition(".")[0]
        return self._homes.get(name)
