"""Finds the weights of which a call needs only some rows at a time: experts, embedding tables and the head."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from torchferry._adapters import transformers
from torchferry._C import Access
from torchferry._offload.plan.blocks import is_callable, layers_of
from torchferry._offload.plan.inventory import Entry
from torchferry._offload.weights import parts
from torchferry._support.library import definer_of, package_of

TABLES = (nn.Embedding, nn.EmbeddingBag)
# A lookup makes the host wait for its ids, which a small table is not worth. Inside a layer it stalls more.
_FEWEST_ROWS, _FEWEST_ROWS_IN_A_LAYER = 256, 4096

OwnEntries = Callable[[nn.Module], list[Entry]]


class RowBlock(NamedTuple):
    name: str
    module: nn.Module
    entries: list[Entry]
    access: Access
    rows: int = 1
    layer: nn.Module | None = None  # that holds a layer's experts; the module itself if they are stacked


def has_rows(entry: Entry, count: int) -> bool:
    """Whether each of so many rows lies in one piece."""
    like = entry.like
    return like.dim() > 1 and len(like) == count and like.stride(0) * count == like.numel()


def is_plain_matrix(entry: Entry) -> bool:
    is_plain = type(entry.tensor) in (nn.Parameter, torch.Tensor) and entry.sites[0].owner is entry.sites[0].module
    return is_plain and entry.like.dim() == 2 and has_rows(entry, len(entry.like))


def can_run_in_pieces(experts: nn.Module, count: int) -> bool:
    """Whether all that the module has per expert is in its own parameters and buffers, as tensors of no other class."""
    own = chain(experts.parameters(recurse=False), experts.buffers(recurse=False))
    beneath = (one for child in experts.children() for one in chain(child.parameters(), child.buffers()))
    others = chain(beneath, (one for one in vars(experts).values() if isinstance(one, torch.Tensor)))
    is_plain = not any(parts.is_wrapper(one) or parts.has_own_to(one) for one in own)
    return is_plain and not any(count in one.shape for one in others)


def find_experts(model: nn.Module, own: OwnEntries) -> Iterator[RowBlock]:
    seen: set[nn.Module] = set()
    for prefix, parent in chain([("", nn.ModuleDict({"_": model}))], model.named_modules()):
        if parent in seen or "forward" in vars(parent):  # a fused kernel in its place may read all experts directly
            continue
        for key, child in parent.named_children():
            name = f"{prefix}.{key}" if prefix else "" if child is model else key
            if child in seen:
                continue
            if count := transformers.count_of_experts(child):
                entries = [one for one in own(child) if has_rows(one, count) and _is_only_in(one, {child})]
                found = [RowBlock(name, child, entries, Access.EXPERTS, count, child)]
            elif _is_list_of_experts(key, child, parent):
                found = [_member(f"{name}.{index}", one, child, own) for index, one in _with_weights(child).items()]
            else:
                continue
            seen.update(child.modules())
            yield from (block for block in found if block.entries)


def _member(name: str, expert: nn.Module, experts: nn.Module, own: OwnEntries) -> RowBlock:
    inside = dict.fromkeys(expert.modules())
    entries = dict.fromkeys(one for inner in inside for one in own(inner) if _is_only_in(one, set(inside)))
    return RowBlock(name, expert, list(entries), Access.EXPERTS, 1, experts)


def _is_only_in(entry: Entry, modules: set[nn.Module]) -> bool:
    return all(site.module in modules for site in entry.sites)


def _with_weights(experts: nn.Module) -> dict[str, nn.Module]:
    """The list may also hold a dropout or the like."""
    return {key: child for key, child in experts.named_children() if next(child.parameters(), None) is not None}


def _is_list_of_experts(name: str, module: nn.Module, parent: nn.Module) -> bool:
    """It has like elements, and either that name, or a router with an output for each beside it."""
    members = list(_with_weights(module).values()) if isinstance(module, nn.ModuleList | nn.ModuleDict) else []
    if len(members) < 2 or len(set(map(type, members))) > 1 or not is_callable(members[0]) or "shared" in name:
        return False
    routers = (child for key, child in parent.named_children() if "gat" in key or "rout" in key)
    weights = (one for router in routers if router is not module for one in router.parameters() if one.dim() == 2)
    return "expert" in name.lower() or any(len(one) == len(members) for one in weights)


def matrix_of(name: str, module: nn.Module, own: OwnEntries) -> RowBlock | None:
    """The weight of a table or of a linear layer."""
    is_table = isinstance(module, TABLES) and module.max_norm is None  # with one, a lookup writes to the table
    if is_table or isinstance(module, nn.Linear):
        for entry in filter(is_plain_matrix, own(module)):
            if any(site.module is module and site.attribute == "weight" for site in entry.sites):
                return RowBlock(name, module, [entry], Access.LOOKUP if is_table else Access.PIECES, len(entry.like))
    return None


def find_matrices(model: nn.Module, own: OwnEntries) -> Iterator[RowBlock]:
    """The large tables, and each linear layer outside the model's lists that would take more than two slots."""
    layers = [layer for _, layer in layers_of(model)]
    in_layers = {inner for layer in layers for inner in layer.modules() if inner is not layer}
    listed = set(layers)
    largest = max((sum(one.nbytes for inner in layer.modules() for one in own(inner)) for layer in layers), default=0)
    for name, module in model.named_modules():
        if not isinstance(module, TABLES) and (module in in_layers or module in listed):
            continue
        # The weight stays a placeholder in the call, so that must be known to run no raw kernel.
        is_known = package_of(definer_of(type(module), "forward")) in ("torch", transformers.TRANSFORMERS.package)
        if not is_known or "forward" in vars(module) or (block := matrix_of(name, module, own)) is None:
            continue
        if block.access == Access.LOOKUP:
            if block.rows >= (_FEWEST_ROWS_IN_A_LAYER if module in in_layers else _FEWEST_ROWS):
                yield block
        elif 0 < 2 * largest < block.entries[0].nbytes:
            yield block
