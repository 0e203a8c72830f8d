"""PyG's graphs."""

import copy
from typing import Any

import torch

from torchferry._C import Handling
from torchferry._support.library import Library, derives_from, package_of
from torchferry._support.rules import Opened, Rule

_GRAPHS = "entering graphs"
PYG = Library(
    "torch_geometric",
    {_GRAPHS: ["torch_geometric.data:Data.stores", "torch_geometric.data.storage:NodeStorage._key"]},
)


def _open_graph(graph: Any, device: torch.device | None, snapshot: bool) -> Opened:
    """PyG's `to` works in place, so this fills a copy. `apply` turns tuples into lists, as it does under `to`."""
    result = copy.copy(graph).apply(lambda value: value)
    stores = result.stores
    contents = [dict(store.items()) for store in stores]
    for store, content in zip(stores, contents, strict=True):
        for key in content:
            del store[key]  # a pending move must keep no source alive

    def build(moved: list[dict[str, Any]]) -> Any:
        for store, content in zip(stores, moved, strict=True):
            store.update(content)
        return result

    # How a batch of graphs is divided.
    slices = [vars(owner).get(name) for owner in (graph, *stores) for name in ("_slice_dict", "_inc_dict")]
    if len(stores) > 1:
        by_store = {store._key: content for store, content in zip(stores, contents, strict=True)}
        return Opened(by_store, build, constants=slices)
    keys = list(contents[0])
    return Opened(contents[0], lambda moved: build([dict(zip(keys, moved, strict=True))]), constants=slices)


def _open_in_place(graph: Any, device: torch.device | None, snapshot: bool) -> Opened:
    opened = _open_graph(graph, device, snapshot)

    def build(moved: list[Any]) -> Any:
        for store, result in zip(graph.stores, opened.build(moved).stores, strict=True):
            store.update(dict(result.items()))
        return graph

    return Opened(opened.children, build)


def rule_for(cls: type, is_leaf: bool) -> Rule | None:
    is_graph = any(derives_from(cls, PYG.package, name) for name in ("Data", "HeteroData", "TemporalData"))
    has_own_methods = any(package_of(getattr(cls, name, None)) != PYG.package for name in ("to", "apply"))
    if not is_graph or has_own_methods or not PYG.offers(_GRAPHS, "Their own `to` moves them."):
        return None
    return Rule(Handling.OPEN, _open_graph)


def in_place(rule: Rule | None) -> Rule | None:
    """`rule`, but a graph changes in place, as it does under its own `to`."""
    return Rule(Handling.OPEN, _open_in_place) if rule is not None and rule.opener is _open_graph else rule
