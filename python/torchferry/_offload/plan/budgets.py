"""Resolves the defaults of each entry point, so that the planner gets plain numbers."""

import functools
import sys

import torch

from torchferry import _C
from torchferry._offload.plan.device_map import DeviceMap
from torchferry._offload.plan.inventory import Entry
from torchferry._support.memory import free_memory, host_memory_per_rank, require_free_memory
from torchferry._support.sizes import Budget, parse_budget


def device_bytes(budget: Budget, device: torch.device) -> int:
    """By default it is half of the free memory."""
    given = parse_budget(budget, functools.partial(require_free_memory, device))
    return require_free_memory(device) // 2 if given is None else given


def host_bytes(host_budget: Budget) -> int | None:
    return parse_budget(host_budget, host_memory_per_rank, "host_budget")


def resolve_budgets(device_map: DeviceMap, budget: Budget, on_host: int | None, train: bool) -> _C.Budgets:
    device = device_map.main_device
    # Without a budget, a device map or the CPU gets two slots and no more.
    keeps_weights = budget is not None or not (device_map.is_mapped or device.type == "cpu")
    if keeps_weights:
        on_device = device_bytes(budget, device)
    else:
        on_device = sys.maxsize if (free := free_memory(device)) is None else free
    name = f"The default budget, from the free memory of {device}," if budget is None else "The budget"
    return _C.Budgets(on_device, on_host, name, keeps_weights, _C.has_lane(device), expects_batches=train)


def role_of(entry: Entry, device_map: DeviceMap) -> _C.Role:
    """What a device map puts on its device, and what has to stay on the CPU anyway, takes nothing from the slots."""
    is_wanted_there = entry.device.type == "cpu" or (device_map.is_mapped and entry.role == _C.Role.FROZEN)
    stays = entry.tier == _C.Tier.DEVICE and entry.role != _C.Role.AUXILIARY
    return _C.Role.PLACED if stays and is_wanted_there else entry.role
