"""Groups the weights that may be streamed into units, and asks the scheduler's planner which of them stay resident."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from torch import nn

from torchferry import _C
from torchferry._offload.blocks import BlockFinder, Matcher
from torchferry._offload.budget import UNLIMITED, free_memory
from torchferry._offload.inventory import Entry, Inventory
from torchferry._offload.layout import Layout, Tier


@dataclass
class Plan:
    resident: list[Entry]
    units: list[list[Entry]]  # the streamed weights
    blocks: dict[int, list[int]]  # from the id of a module to the units that its call needs
    slot_bytes: int


@dataclass
class _Block:
    label: str
    module: nn.Module | None  # None for a container's own weight, which is fetched when it is read
    units: list[int]


def _padded(nbytes: int) -> int:
    return -(-nbytes // _C.WEIGHT_ALIGNMENT) * _C.WEIGHT_ALIGNMENT


def _group(
    model: nn.Module, entries: list[Entry], matches: Matcher, budget: int
) -> tuple[list[list[Entry]], list[_Block]]:
    """Returns the units and the blocks. A unit is the weights of one tier that the same blocks use."""
    own: dict[int, list[Entry]] = {}
    for entry in entries:
        for site in entry.sites:
            own.setdefault(id(site.module), []).append(entry)

    def beneath(module: nn.Module) -> set[Entry]:
        return {entry for inner in module.modules() for entry in own.get(id(inner), ())}

    modules = {id(module): module for module in model.modules()}
    size = functools.cache(lambda identity: sum(entry.nbytes for entry in beneath(modules[identity])))
    blocks: dict[int, _Block] = {}
    users: dict[Entry, list[int]] = {}
    for name, module in BlockFinder(lambda module: size(id(module)), matches, budget).find(model):
        if id(module) not in blocks:
            kind = type(module).__name__
            blocks[id(module)] = _Block(f"the block {name!r} ({kind})" if name else f"the {kind}", module, [])
            for entry in beneath(module):
                users.setdefault(entry, []).append(id(module))

    units: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        if entry not in users:
            users[entry] = [id(entry)]
            blocks[id(entry)] = _Block(f"the parameter {entry.name!r}", None, [])
        units.setdefault((*users[entry], entry.tier), []).append(entry)
    for index, unit in enumerate(units.values()):
        for user in users[unit[0]]:
            blocks[user].units.append(index)
    return list(units.values()), list(blocks.values())


def _default_budget(layout: Layout) -> int:
    if layout.main_device.type == "cpu":
        return UNLIMITED
    free = free_memory(layout.main_device)
    if free is None and not layout.is_mapped:
        raise ValueError(f"{layout.main_device} does not tell its free memory. Pass a budget.")
    return UNLIMITED if free is None else free if layout.is_mapped else free // 2


def make_plan(model: nn.Module, inventory: Inventory, layout: Layout, budget: int | None, matches: Matcher) -> Plan:
    fixed = [entry for entry in inventory.weights if entry.tier is Tier.DEVICE]
    movable = [entry for entry in inventory.weights if entry.tier is not Tier.DEVICE]
    here = [entry for entry in fixed + inventory.buffers if entry.device == layout.main_device]
    limit = _default_budget(layout) if budget is None else budget
    origin = (
        "The budget" if budget is not None else f"The default budget, from the free memory of {layout.main_device},"
    )
    stated = f"{origin} is {limit:,} bytes"
    if not layout.is_mapped and layout.main_device.type != "cpu" and (unusual := sum(entry.nbytes for entry in fixed)):
        largest = max(fixed, key=lambda entry: entry.nbytes)
        stated += f", of which {unusual:,} go to parameters that cannot be streamed, such as {largest.name!r}"
        limit, here = limit - unusual, inventory.buffers
        if limit < 0:
            raise ValueError(f"{stated}.")
    if not movable:
        return Plan(fixed, [], {}, 0)

    units, blocks = _group(model, movable, matches, limit)
    exact = [sum(entry.nbytes for entry in unit) for unit in units]
    padded = [sum(_padded(entry.nbytes) for entry in unit) for unit in units]
    worst = max(blocks, key=lambda block: sum(exact[unit] for unit in block.units))
    if (needed := sum(exact[unit] for unit in worst.units)) > limit:
        hint = "" if layout.is_mapped else " Raise it, or name smaller modules in `blocks`."
        raise ValueError(f"{stated}, but {worst.label} alone needs {needed:,}.{hint}")

    # Buffers and fixed weights count against the budget. Under a device map, they do not shrink the two slots.
    slot = max(sum(padded[unit] for unit in block.units) for block in blocks)
    room = limit - sum(entry.nbytes for entry in here)
    if budget is None and (layout.is_mapped or limit == UNLIMITED):
        room = min(room, 2 * slot)
    elif layout.is_mapped:
        room = max(room, min(limit, 2 * slot))
    if room >= sum(exact):
        return Plan(fixed + movable, [], {}, 0)
    kept, slot_bytes = _C.plan_residency(padded, [block.units for block in blocks], max(room, 0))

    streamed = {old: new for new, old in enumerate(index for index, stays in enumerate(kept) if not stays)}
    return Plan(
        resident=fixed + [entry for unit, stays in zip(units, kept, strict=True) if stays for entry in unit],
        units=[units[index] for index in streamed],
        blocks={
            id(block.module): [streamed[unit] for unit in block.units if unit in streamed]
            for block in blocks
            if block.module is not None
        },
        slot_bytes=slot_bytes,
    )
