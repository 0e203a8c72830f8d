"""Decides what the call of each module needs: where its inputs go, and which units it borrows."""

from dataclasses import dataclass

import torch
from torch import nn

from torchferry._offload.plan.device_map import DeviceMap
from torchferry._offload.plan.inventory import Entry
from torchferry._offload.plan.planner import Plan


@dataclass
class CallPlan:
    device: torch.device | None  # where its inputs go; None leaves that to the module's children
    is_on_one_device: bool  # so its children need not move their inputs again
    units: list[int]
    is_whole_forward: bool  # the module holds several blocks, so its call shows the scheduler their order
    returns_outputs: bool  # to the device of the first input


def _units_by_module(model: nn.Module, plan: Plan) -> dict[int, list[int]]:
    """A module inside a block has the units of its own weights, for when it is called without the block."""
    own: dict[int, set[int]] = {}
    for number, unit in enumerate(plan.units):
        for site in (site for entry in unit for site in entry.sites):
            own.setdefault(id(site.module), set()).add(number)
    in_blocks = (inner for module in model.modules() if plan.units_of.get(id(module)) for inner in module.modules())
    return {id(one): sorted({unit for inner in one.modules() for unit in own.get(id(inner), ())}) for one in in_blocks}


def plan_calls(
    model: nn.Module, entries: list[Entry], device_map: DeviceMap, plan: Plan
) -> list[tuple[nn.Module, CallPlan]]:
    """Plans the call of each module that holds tensors, or that the map puts on another device than its parent."""
    own: dict[int, list[torch.device]] = {}
    for entry in entries:
        for site in entry.sites:
            own.setdefault(id(site.module), []).append(entry.device)
    units_of = _units_by_module(model, plan)

    plans: dict[int, tuple[nn.Module, CallPlan]] = {}
    for name, module in model.named_modules():
        devices = [device for inner in module.modules() for device in own.get(id(inner), ())]
        destination = device_map.find(name)
        if not devices and name and (destination is None or destination == device_map.find(name.rpartition(".")[0])):
            continue
        # Inputs go where the module first needs them. A container that spans devices leaves that to its children.
        device: torch.device | None = None
        if devices and (id(module) in own or len(set(devices)) == 1 or not name):
            device = devices[0]
        elif destination is not None or not name:
            device = destination.device if destination else device_map.main_device
        holds_blocks = id(module) not in units_of and any(id(inner) in units_of for inner in module.modules())
        plans[id(module)] = (
            module,
            CallPlan(
                device=device,
                is_on_one_device=device is not None and set(devices) <= {device},
                units=units_of.get(id(module), []),
                is_whole_forward=not name or holds_blocks,
                returns_outputs=device_map.is_mapped and not name,
            ),
        )
    for module, one in plans.values():
        inside = (plans[id(inner)][1] for inner in module.modules() if id(inner) in plans)
        one.is_on_one_device &= all(other.device == one.device for other in inside)
    return list(plans.values())
