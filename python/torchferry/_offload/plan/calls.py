"""Decides what the call of each module needs: where its inputs go, and which units it borrows."""

from dataclasses import dataclass

import torch
from torch import nn

from torchferry._offload.plan.device_map import DeviceMap
from torchferry._offload.plan.inventory import Entry
from torchferry._offload.plan.planner import Plan
from torchferry._offload.plan.rows import RowBlock


@dataclass
class CallPlan:
    device: torch.device | None  # where its inputs go; None leaves that to the module's children
    is_on_one_device: bool  # so its children need not move their inputs again
    units: list[int]
    is_whole_forward: bool  # the module holds several blocks, so its call shows the scheduler their order
    returns_outputs: bool  # to the device of the first input
    output_device: torch.device | None  # the model's, for a layer that a list of devices has put on another
    experts: RowBlock | None  # if the call says which of its experts it needs
    inner_experts: list[int]  # the units of the one layer of experts that it contains


def _units_by_module(plan: Plan) -> dict[int, list[int]]:
    """A module inside a block has the units of its own weights, for when it is called without the block."""
    own: dict[int, set[int]] = {}
    for number, unit in enumerate(plan.units):
        for site in (site for entry in unit for site in entry.sites):
            own.setdefault(id(site.module), set()).add(number)
    found: dict[int, set[int]] = {}
    for block, units in plan.units_of:
        for module in block.modules():
            beneath = {unit for inner in module.modules() for unit in own.get(id(inner), ())}
            found.setdefault(id(module), set()).update(beneath.intersection(units))
    return {identity: sorted(units) for identity, units in found.items()}


def plan_calls(
    model: nn.Module, entries: list[Entry], device_map: DeviceMap, plan: Plan
) -> list[tuple[nn.Module, CallPlan]]:
    """Plans the call of each module that holds tensors, or that the map puts on another device than its parent."""
    own: dict[int, list[torch.device]] = {}
    for entry in entries:
        for site in entry.sites:
            own.setdefault(id(site.module), []).append(entry.device)
    units_of = _units_by_module(plan)
    stacked = {block: units for block, units in plan.units_of if block in plan.experts and plan.experts[block].rows > 1}

    plans: dict[int, tuple[nn.Module, CallPlan]] = {}
    for name, module in model.named_modules():
        devices = [device for inner in module.modules() for device in own.get(id(inner), ())]
        destination = device_map.find(name)
        if not devices and name and (destination is None or destination == device_map.find(name.rpartition(".")[0])):
            continue
        # Inputs go where the module first needs them. A container that spans devices leaves that to its children.
        device: torch.device | None = None
        if device_map.others and destination is not None:
            device = destination.device
        elif devices and (id(module) in own or len(set(devices)) == 1 or not name):
            device = devices[0]
        elif destination is not None or not name:
            device = destination.device if destination else device_map.main_device
        holds_blocks = id(module) not in units_of and any(id(inner) in units_of for inner in module.modules())
        expert_layers = [stacked[inner] for inner in module.modules() if inner in stacked and inner is not module]
        is_elsewhere = not device_map.is_mapped and bool(name) and name in device_map.destinations
        plans[id(module)] = (
            module,
            CallPlan(
                device=device,
                is_on_one_device=device is not None and set(devices) <= {device},
                units=units_of.get(id(module), []),
                is_whole_forward=not name or holds_blocks,
                returns_outputs=device_map.is_mapped and not name,
                output_device=device_map.main_device if is_elsewhere else None,
                experts=plan.experts.get(module) if units_of.get(id(module)) else None,
                inner_experts=expert_layers[0] if name and len(expert_layers) == 1 else [],
            ),
        )
    for module, one in plans.values():
        inside = (plans[id(inner)][1] for inner in module.modules() if id(inner) in plans)
        one.is_on_one_device &= all(other.device == one.device for other in inside)
    return list(plans.values())
