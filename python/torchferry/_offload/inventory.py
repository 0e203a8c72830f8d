"""Lists a model's weights and buffers, checks them against the layout and the checkpoint, and changes nothing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry import _private_torch as private
from torchferry._offload.checkpoint import Tensors, read_tensor
from torchferry._offload.layout import Home, Layout, Tier
from torchferry._offload.names import CheckpointNames


@dataclass(eq=False)
class Site:
    """One attribute of one module. It has several names if the module is registered more than once."""

    module: nn.Module
    attribute: str
    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Entry:
    """One weight or buffer on one device. Tied tensors are one entry with several sites."""

    sites: list[Site]
    device: torch.device
    tier: Tier
    key: str | None  # in the checkpoint, if the values come from there

    @property
    def name(self) -> str:
        return self.sites[0].names[0]

    @property
    def tensor(self) -> torch.Tensor:
        return self.sites[0].tensor

    @property
    def nbytes(self) -> int:
        return self.tensor.numel() * self.tensor.element_size()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of no subclass, and passes the engine's test for plain data."""
    return type(tensor) in (nn.Parameter, torch.Tensor) and _C.is_plain_data(tensor)


def _sites(model: nn.Module, table_of: Callable[[nn.Module], dict[str, Any]]) -> list[Site]:
    sites: dict[tuple[int, str], Site] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in table_of(module).items():
            if tensor is None:
                continue
            name = f"{prefix}.{attribute}" if prefix else attribute
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name!r} has no shape yet. Run the model once before you offload it.")
            sites.setdefault((id(module), attribute), Site(module, attribute, tensor)).names.append(name)
    return list(sites.values())


def _aliases(sites: list[Site]) -> dict[int, list[str]]:
    aliases: dict[int, list[str]] = {}
    for site in sites:
        aliases.setdefault(id(site.tensor), []).extend(site.names)
    return aliases


def _identity(tensor: torch.Tensor, key: str | None) -> Hashable:
    """A key that is equal for tied tensors, even if they are different objects."""
    if not is_plain(tensor) or tensor.numel() == 0:
        return id(tensor)
    values = key if key is not None else (tensor.device, tensor.data_ptr())
    return values, tensor.shape, tensor.stride(), tensor.dtype


def _first_home(layout: Layout, site: Site) -> Home | None:
    return next(filter(None, map(layout.find, site.names)), None)


class Inventory:
    def __init__(self, model: nn.Module, layout: Layout, checkpoint: Tensors | None) -> None:
        parameters, buffers = _sites(model, private.parameter_table), _sites(model, private.buffer_table)
        self.checkpoint = checkpoint
        self._layout = layout
        self._names = None
        if checkpoint is not None:
            names = [name for site in parameters + buffers for name in site.names]
            self._names = CheckpointNames(model, names, checkpoint)
        self.weights = self._list_weights(parameters)
        self.buffers = self._list_buffers(buffers)
        for entry in self.weights + self.buffers:
            if checkpoint is not None and entry.key is not None:
                read_tensor(checkpoint, entry.key, entry.tensor)

    def _list_weights(self, sites: list[Site]) -> list[Entry]:
        aliases = _aliases(sites)
        some_are_meta = any(site.tensor.is_meta for site in sites)
        entries: dict[Hashable, Entry] = {}
        for site in sites:
            tensor, name = site.tensor, site.names[0]
            home = _first_home(self._layout, site)
            if home is None:
                raise ValueError(f"device_map leaves out the parameter {name!r}.")
            key = None
            if self._names is not None and (tensor.is_meta or not some_are_meta):
                key = self._names.require(aliases[id(tensor)])
                if not is_plain(tensor):
                    raise TypeError(f"{name!r} is no plain dense parameter, and cannot be read from a checkpoint.")
            elif tensor.is_meta:
                raise ValueError(f"The parameter {name!r} is on meta and has no values. Pass a checkpoint.")
            tier = home.tier if key is not None else min(home.tier, Tier.HOST)
            if not is_plain(tensor) or tensor.numel() == 0 or (tier is Tier.HOST and home.device.type == "cpu"):
                tier = Tier.DEVICE
            entry = entries.setdefault((_identity(tensor, key), home.device), Entry([], home.device, tier, key))
            entry.sites.append(site)
            entry.tier = min(entry.tier, tier)
        return list(entries.values())

    def _list_buffers(self, sites: list[Site]) -> list[Entry]:
        aliases = _aliases(sites)
        beside = {id(site.module): entry.device for entry in self.weights for site in entry.sites}
        entries: dict[Hashable, Entry] = {}
        for site in sites:
            if site.tensor.is_meta:
                raise ValueError(
                    f"The buffer {site.names[0]!r} is on meta, but buffers must be real. Build the model under "
                    "accelerate.init_empty_weights(), which puts only parameters there."
                )
            home = _first_home(self._layout, site)
            device = home.device if home else beside.get(id(site.module), self._layout.main_device)
            saved = private.is_persistent(site.module, site.attribute)
            key = self._names.find(aliases[id(site.tensor)]) if self._names and saved else None
            entries.setdefault((id(site.tensor), device), Entry([], device, Tier.DEVICE, key)).sites.append(site)
        return list(entries.values())

    def values_of(self, entry: Entry) -> torch.Tensor:
        """The entry's values, with its dtype and layout, wherever they are now."""
        if self.checkpoint is None or entry.key is None:
            return entry.tensor.detach()
        values = read_tensor(self.checkpoint, entry.key, entry.tensor)
        is_alike = values.dtype == entry.tensor.dtype and values.stride() == entry.tensor.stride()
        if entry.device.type != "cpu" and is_alike:
            return values
        return torch.empty_like(entry.tensor, device="cpu").copy_(values)
