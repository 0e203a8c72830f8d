"""Describes a model's weights and blocks to the C++ planner, which spends the budgets."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from torchferry import _C
from torchferry._adapters import diffusers, transformers
from torchferry._C import Access
from torchferry._offload.plan.blocks import BlockFinder, Components, FoundBlock, Matcher
from torchferry._offload.plan.inventory import Entry
from torchferry._offload.plan.rows import (
    RowBlock,
    can_run_in_pieces,
    find_experts,
    find_matrices,
    is_plain_matrix,
    matrix_of,
)

# Guesses at the share of a block's bytes that one step moves. Only their order matters much.
_USES = {Access.WHOLE: 1.0, Access.PIECES: 1.0, Access.EXPERTS: 1 / 8, Access.LOOKUP: 1 / 1000}
_STEPS_PER_RUN = 20  # of a denoiser or a decoder, per call of an encoder


@dataclass
class Plan:
    spent: _C.OffloadPlan
    units: list[list[Entry]]  # the streamed weights
    units_of: list[tuple[nn.Module, list[int]]]  # each block, and what its call borrows
    experts: dict[nn.Module, RowBlock]


def make_plan(
    model: nn.Module, entries: list[Entry], roles: list[_C.Role], budgets: _C.Budgets, matches: Matcher
) -> Plan:
    """`entries` are those of the device that the budgets are for."""
    items = [_C.BudgetItem(one.name, one.nbytes, one.tier, role) for one, role in zip(entries, roles, strict=True)]
    described = _Description(model, entries, matches)
    spent = _C.plan_offload(items, described.blocks, budgets)
    borrowers = described.borrowers
    return Plan(
        spent,
        [[entries[index] for index in unit.weights] for unit in spent.units],
        [(borrowers[number], units) for number, units in spent.units_of.items() if units and number in borrowers],
        {block.module: block for block in described.experts},
    )


def _run_once(model: nn.Module) -> set[nn.Module]:
    outer = [part for module in model.modules() for part in transformers.parts_that_run_once(module)]
    if isinstance(model, Components):
        outer += [component for name, component in model.named_children() if diffusers.runs_once(name)]
    return {inner for module in outer for inner in module.modules()}


class _Description:
    """The blocks of a model, as the planner takes them."""

    def __init__(self, model: nn.Module, entries: list[Entry], matches: Matcher) -> None:
        self.borrowers: dict[int, nn.Module] = {}  # by the number of a block, unless its operations borrow
        self._count = 0
        self._numbers = {entry: index for index, entry in enumerate(entries)}
        self._run_once = _run_once(model)
        self._own: dict[nn.Module, list[Entry]] = defaultdict(list)  # that are in no block yet
        for entry in entries:
            for module in {site.module for site in entry.sites} if entry.tier != _C.Tier.DEVICE else ():
                self._own[module].append(entry)

        self.experts = list(find_experts(model, self._own.__getitem__))
        self.blocks = list(map(self._take_rows, self.experts))
        self.blocks += map(self._take_rows, list(find_matrices(model, self._own.__getitem__)))
        size = functools.cache(lambda module: sum(entry.nbytes for entry in self._beneath(module)))
        self.blocks += self._divide(model, BlockFinder(size, matches, model).find(model))

    def _beneath(self, module: nn.Module) -> set[Entry]:
        return {entry for inner in module.modules() for entry in self._own[inner]}

    def _block(self, label: str, module: nn.Module, entries: Iterable[Entry], access: Access, rows: int) -> _C.Block:
        self._count += 1
        uses = _USES[access] / (_STEPS_PER_RUN if module in self._run_once else 1)
        return _C.Block(self._count, label, sorted(self._numbers[entry] for entry in entries), uses, access, rows)

    def _called(self, name: str, module: nn.Module, entries: Iterable[Entry], access: Access, rows: int) -> _C.Block:
        label = f"the block {name!r} ({type(module).__name__})" if name else f"the {type(module).__name__}"
        block = self._block(label, module, entries, access, rows)
        if access in (Access.WHOLE, Access.EXPERTS):
            self.borrowers[self._count] = module
        return block

    def _take_rows(self, found: RowBlock) -> _C.Block:
        taken = set(found.entries)
        for inner in found.module.modules():
            self._own[inner] = [entry for entry in self._own[inner] if entry not in taken]
        block = self._called(*found[:5])
        block.layer = id(found.layer)
        block.has_pieces = found.layer is found.module and can_run_in_pieces(found.module, found.rows)
        return block

    def _divide(self, parent: nn.Module, found: list[FoundBlock]) -> list[_C.Block]:
        """A container's own weight is a block by itself, and is fetched when it is read."""
        blocks = {one.module: one for one in found}.values()
        loose = self._beneath(parent).difference(*(self._beneath(one.module) for one in blocks))
        return [*map(self._whole, blocks), *map(self._single, sorted(loose, key=self._numbers.__getitem__))]

    def _whole(self, found: FoundBlock) -> _C.Block:
        name, module, entries = found.name, found.module, self._beneath(found.module)
        block = self._called(name, module, entries, Access.WHOLE, 1)
        block.is_stage = found.is_stage
        if found.parts:
            block.parts = self._divide(module, found.parts)
        elif matrix := matrix_of(name, module, self._own.__getitem__):
            rest = self._called(name, module, entries.difference(matrix.entries), Access.WHOLE, 1)
            block.parts = [rest, self._called(*matrix[:5])]
        return block

    def _single(self, entry: Entry) -> _C.Block:
        label, module = f"the parameter {entry.name!r}", entry.sites[0].module
        block = self._block(label, module, [entry], Access.WHOLE, 1)
        if is_plain_matrix(entry):
            block.parts = [self._block(label, module, [entry], Access.PIECES, len(entry.like))]
        return block
