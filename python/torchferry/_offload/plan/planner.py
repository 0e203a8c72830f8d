"""Describes a model's weights and blocks to the C++ planner, which spends the budgets."""

import functools
from dataclasses import dataclass

from torch import nn

from torchferry import _C
from torchferry._offload.plan.blocks import BlockFinder, Matcher
from torchferry._offload.plan.inventory import Entry


@dataclass
class Plan:
    units: list[list[Entry]]  # the streamed weights
    on_disk: list[bool]  # for each unit
    units_of: dict[int, list[int]]  # by the id of a block
    slot_bytes: int
    spare_host_bytes: int


def make_plan(model: nn.Module, entries: list[Entry], budgets: _C.Budgets, matches: Matcher) -> Plan:
    """`entries` are those of the device that the budgets are for."""
    items = [_C.BudgetItem(entry.name, entry.nbytes, entry.tier, entry.role) for entry in entries]
    plan = _C.plan_offload(items, budgets, functools.partial(_find_blocks, model, entries, matches))
    units = [[entries[index] for index in unit] for unit in plan.units]
    return Plan(units, plan.on_disk, plan.units_of, plan.slot_bytes, plan.spare_host_bytes)


def _find_blocks(
    model: nn.Module, entries: list[Entry], matches: Matcher, streamed: list[int], limit: int
) -> list[_C.Block]:
    own: dict[int, list[int]] = {}
    for index in streamed:
        for site in entries[index].sites:
            own.setdefault(id(site.module), []).append(index)

    def beneath(module: nn.Module) -> set[int]:
        return {index for inner in module.modules() for index in own.get(id(inner), ())}

    modules = {id(module): module for module in model.modules()}
    size = functools.cache(lambda identity: sum(entries[index].nbytes for index in beneath(modules[identity])))
    blocks: dict[int, _C.Block] = {}
    loose = set(streamed)
    for name, module in BlockFinder(lambda module: size(id(module)), matches, limit).find(model):
        label = f"the block {name!r} ({type(module).__name__})" if name else f"the {type(module).__name__}"
        blocks.setdefault(id(module), _C.Block(id(module), label, sorted(beneath(module))))
        loose -= beneath(module)
    # A container's own weight is a block by itself, and is fetched when it is read.
    singles = [
        _C.Block(id(entries[index]), f"the parameter {entries[index].name!r}", [index]) for index in sorted(loose)
    ]
    return [*blocks.values(), *singles]
