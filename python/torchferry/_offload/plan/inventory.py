"""Lists a model's weights and buffers, checks them against the device map and the checkpoint, and changes nothing."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from torchferry._adapters.torch.modules import buffer_table, is_persistent, parameter_table
from torchferry._C import Role, Tier
from torchferry._offload.checkpoint import Stored, named_tensors
from torchferry._offload.plan.device_map import Destination, DeviceMap
from torchferry._offload.weights import parts

# A smaller vector may be a running statistic, whose updates torch does not count, or be read by a raw kernel.
_LARGE_VECTOR_BYTES = 1 << 20


@dataclass(eq=False)
class Site:
    """One place that holds a tensor. It has several names if its module is registered more than once."""

    module: nn.Module  # whose call uses the tensor
    owner: Any  # the module, or a tensor of which this one is a part
    table_of: Callable[[Any], dict[str, Any]]
    attribute: str
    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)

    @property
    def place(self) -> tuple[dict[str, Any], str]:
        return self.table_of(self.owner), self.attribute

    def put(self, tensor: torch.Tensor) -> None:
        self.tensor = self.table_of(self.owner)[self.attribute] = tensor


class Carried(NamedTuple):
    """What an earlier plan had in memory for a tensor from a checkpoint."""

    values: torch.Tensor
    is_unchanged: bool  # for certain


@dataclass(eq=False)
class Entry:
    """One tensor on one device. Tied tensors are one entry with several sites."""

    sites: list[Site]
    device: torch.device
    tier: Tier
    role: Role
    stored: Stored | None  # if the values come from a checkpoint
    moves_whole: bool  # by its own `to`, and not as plain data
    carried: Carried | None = None

    @property
    def name(self) -> str:
        return self.sites[0].names[0]

    @property
    def tensor(self) -> torch.Tensor:
        return self.sites[0].tensor

    @property
    def nbytes(self) -> int:
        if parts.is_wrapper(self.tensor) and not self.moves_whole:
            return 0  # its parts are entries of their own
        return self.tensor.numel() * self.tensor.element_size()

    def __post_init__(self) -> None:
        self.shape = self.tensor.shape  # when it was listed

    @functools.cached_property
    def like(self) -> torch.Tensor:
        """A dense tensor on meta with the entry's layout."""
        tensor = self.tensor
        if type(tensor) is nn.Parameter and tensor.is_contiguous():  # `empty_like` on meta is slow Python
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return torch.empty_like(parts.plain(tensor), device="meta")

    def values(self) -> torch.Tensor:
        """The entry's values, with its layout, wherever they are now."""
        if self.stored is None:
            return parts.plain(self.tensor)
        if (carried := self.carried) is not None:
            self.carried = None
            return carried.values
        values = self.stored.read().to(self.tensor.dtype)
        return values if self.tensor.is_contiguous() else torch.empty_like(self.tensor, device="cpu").copy_(values)


def sites_in(model: nn.Module, table_of: Callable[[nn.Module], dict[str, Any]]) -> list[Site]:
    sites: dict[tuple[int, str], Site] = {}
    for name, module, attribute, tensor in named_tensors(model, table_of):
        site = Site(module, module, table_of, attribute, tensor)
        sites.setdefault((id(module), attribute), site).names.append(name)
    return list(sites.values())


def _with_parts(site: Site) -> Iterator[Site]:
    yield site
    for owner, attribute in parts.inner_parts(site.tensor):
        yield Site(site.module, owner, vars, attribute, vars(owner)[attribute], [f"{site.names[0]}.{attribute}"])


def _is_small_vector(tensor: torch.Tensor) -> bool:
    return tensor.dim() < 2 and tensor.numel() * tensor.element_size() < _LARGE_VECTOR_BYTES


def list_entries(model: nn.Module, device_map: DeviceMap, stored: Mapping[int, Stored], train: bool) -> list[Entry]:
    """Returns the parameters and then the buffers, each followed by its parts."""
    destinations: dict[Site, Destination] = {}
    beside: dict[int, torch.device] = {}
    for site in sites_in(model, parameter_table):
        if (destination := device_map.find_first(site.names)) is None:
            raise ValueError(f"device_map leaves out the parameter {site.names[0]!r}.")
        if site.tensor.is_meta and id(site.tensor) not in stored:
            raise ValueError(f"The parameter {site.names[0]!r} is on meta and has no values. Pass a checkpoint.")
        destinations[site], beside[id(site.module)] = destination, destination.device
    for site in sites_in(model, buffer_table):
        if site.tensor.is_meta and id(site.tensor) not in stored:
            raise ValueError(
                f"The buffer {site.names[0]!r} is on meta, but buffers must be real. Build the model under "
                "accelerate.init_empty_weights(), which puts only parameters there."
            )
        destinations[site] = device_map.find_first(site.names) or Destination(
            beside.get(id(site.module), device_map.main_device), Tier.DEVICE
        )

    devices: dict[int, set[torch.device]] = {}
    for site, destination in destinations.items():
        devices.setdefault(id(site.tensor), set()).add(destination.device)
    entries: dict[Hashable, Entry] = {}
    for site, destination in destinations.items():
        for entry in _entries_of(site, destination, stored, train, len(devices[id(site.tensor)]) > 1):
            first = entries.setdefault((_identity(entry), entry.device), entry)
            if first is not entry:
                first.sites += entry.sites
                first.tier = min(first.tier, entry.tier, key=int)
    return list(entries.values())


def _entries_of(
    site: Site, destination: Destination, all_stored: Mapping[int, Stored], train: bool, spans_devices: bool
) -> Iterator[Entry]:
    tensor, name, stored = site.tensor, site.names[0], all_stored.get(id(site.tensor))
    is_buffer = site.table_of is buffer_table
    role = Role.AUXILIARY if is_buffer or (train and _is_small_vector(tensor)) else Role.FROZEN
    if train and tensor.requires_grad and not is_buffer:
        if spans_devices:
            raise ValueError(f"The trainable parameter {name!r} is tied across devices. Map its modules to one.")
        role = Role.TRAINABLE
    splits = parts.splits(tensor, tensor.device)
    has_parts = splits and any(parts.inner_parts(tensor))
    if stored is not None and (not splits or (has_parts and spans_devices)):
        raise TypeError(f"{name!r} is no plain dense tensor, and cannot be read from a checkpoint.")
    if not splits or (has_parts and spans_devices) or (role == Role.TRAINABLE and stored is None):
        yield Entry([site], destination.device, Tier.DEVICE, role, None, moves_whole=True)
        return

    is_state = is_buffer and (_is_small_vector(tensor) or not is_persistent(site.module, site.attribute))
    for part in _with_parts(site):
        stored = all_stored.get(id(part.tensor))
        tier = destination.tier if stored is not None else min(destination.tier, Tier.HOST, key=int)
        if is_buffer:  # a forward may write to it
            tier = min(tier, Tier.HOST_OR_DISK, key=int)
        is_empty = parts.is_wrapper(part.tensor) or part.tensor.numel() == 0
        if role == Role.TRAINABLE or is_state or is_empty or (tier == Tier.HOST and destination.device.type == "cpu"):
            tier = Tier.DEVICE
        yield Entry([part], destination.device, tier, role, stored, moves_whole=False)


def _identity(entry: Entry) -> Hashable:
    """A key that is equal for tied tensors, even if they are different objects."""
    tensor = entry.tensor
    if entry.moves_whole or entry.nbytes == 0:
        return id(tensor)
    values = entry.stored if entry.stored is not None else (tensor.device, tensor.data_ptr())
    return values, tensor.shape, tensor.stride(), tensor.dtype, entry.role == Role.TRAINABLE
