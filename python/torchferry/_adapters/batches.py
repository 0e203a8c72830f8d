"""Takes other libraries' batches apart for the walk, and rebuilds them as their own `to` would.

A class is recognised by the module that defines its `to`. So no library is imported, and a subclass that overrides
`to` is still moved by that method.
"""

import copy
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import PackedSequence

Build = Callable[[list[Any]], Any]
Children = list[Any] | dict[Any, Any]
Parts = tuple[Children, Build] | tuple[Children, Build, bool] | tuple[Children, Build, bool, Any]
"""An object's children, the function that rebuilds it from the moved ones, whether to do so even if none moves, and
what else that function takes from the object, in which an `out` must agree with it."""

Answer = Parts | Literal[True] | None
"""What an adapter tells the walk: the object's parts, True to call its own `to`, or None for the default rules."""

Adapter = Callable[[Any, torch.device, bool], Answer]
"""Gets the object, the target, and whether the source may be refilled once the move has started."""


def _packed_sequence(packed: PackedSequence, device: torch.device, snapshot: bool) -> Parts:
    cls, children = type(packed), packed._asdict()
    sizes = children.pop("batch_sizes")  # they stay on the host
    if snapshot:
        sizes = sizes.clone()
    return children, lambda moved: cls(moved[0], sizes, *moved[1:]), False, sizes


def _graph(graph: Any, device: torch.device, snapshot: bool) -> Parts:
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
        return {store._key: content for store, content in zip(stores, contents, strict=True)}, build, False, slices
    keys = list(contents[0])
    return contents[0], lambda moved: build([dict(zip(keys, moved, strict=True))]), False, slices


def as_its_own_to(obj: Any, parts: Answer) -> Answer:
    """The parts of a library's object, but a graph changes in place, as it does under its own `to`."""
    if not isinstance(parts, tuple) or adapter_for(type(obj)) is not _graph:
        return parts

    def build(moved: list[Any]) -> Any:
        for store, result in zip(obj.stores, parts[1](moved).stores, strict=True):
            store.update(dict(result.items()))
        return obj

    return parts[0], build


def _tensordict(batch: Any, device: torch.device, snapshot: bool) -> Parts:
    cls, children = type(batch), dict(batch._tensordict)
    keys, size, locked = list(children), batch.batch_size, batch.is_locked
    names = list(batch.names) if any(batch.names) else None

    def build(moved: list[Any]) -> Any:
        has_arrived = all(getattr(value, "device", device) == device for value in moved)  # not so under `skip_keys`
        # The public constructor would wait for the device.
        entries = dict(zip(keys, moved, strict=True))
        return cls._new_unsafe(entries, size, device if has_arrived else None, names, lock=locked, nested=False)

    return children, build, batch.device != device


def _lazy_stack(stack: Any, device: torch.device, snapshot: bool) -> Answer:
    if not stack.tensordicts:
        return True
    cls, dim, name, locked = type(stack), stack.stack_dim, stack._td_dim_name, stack.is_locked

    def build(members: list[Any]) -> Any:
        result = cls(*members, stack_dim=dim, stack_dim_name=name)
        return result.lock_() if locked else result

    return list(stack.tensordicts), build


def _tensorclass(batch: Any, device: torch.device, snapshot: bool) -> Answer:
    if batch._is_non_tensor:  # such as a string among the entries
        return [], lambda _: batch.empty(device=device), batch.device != device
    adapter = adapter_for(type(batch._tensordict))
    parts = adapter and adapter(batch._tensordict, device, snapshot)
    if not isinstance(parts, tuple):
        return True
    cls, others, build_inner = type(batch), dict(batch._non_tensordict), parts[1]

    def build(moved: list[Any]) -> Any:
        return cls._from_tensordict(build_inner(moved), others, safe=False)

    return parts[0], build, batch.device != device, others


def _is_cache(obj: object) -> bool:
    return any(base.__module__ == "transformers.cache_utils" for base in type(obj).__mro__)


def key_value_cache(cache: object) -> Parts | None:
    """The parts of one of transformers' caches, or of its layers, for a snapshot. None for any other object."""
    if not _is_cache(cache):
        return None
    kinds = (torch.Tensor, list, tuple, dict)  # the rest, such as a configuration, is shared with the copy
    children = {name: value for name, value in vars(cache).items() if isinstance(value, kinds) or _is_cache(value)}
    result, names = copy.copy(cache), list(children)
    vars(result).update(dict.fromkeys(names))  # a pending move must keep no source alive

    def build(moved: list[Any]) -> Any:
        vars(result).update(zip(names, moved, strict=True))
        keys = getattr(result, "keys", None)
        if isinstance(keys, torch.Tensor) and keys.is_cpu and "device" in vars(result):
            vars(result)["device"] = keys.device
        return result

    return children, build, True


_BY_BASE: dict[tuple[str, str], Adapter] = {
    ("tensordict", "LazyStackedTensorDict"): _lazy_stack,
    ("tensordict", "TensorDict"): _tensordict,
    ("torch_geometric", "Data"): _graph,
    ("torch_geometric", "HeteroData"): _graph,
    ("torch_geometric", "TemporalData"): _graph,
}


def _package_of(obj: object) -> str:
    return str(getattr(obj, "__module__", "")).partition(".")[0]


def adapter_for(cls: type) -> Adapter | None:
    """Returns None unless the class's `to` is one of the known libraries' own."""
    to = getattr(cls, "to", None)
    if to is PackedSequence.to:
        return _packed_sequence
    package = _package_of(to)
    if package not in ("tensordict", "torch_geometric"):
        return None
    if package == "tensordict" and getattr(cls, "_is_tensorclass", False):
        return _tensorclass
    if package == "torch_geometric" and _package_of(getattr(cls, "apply", None)) != package:
        return None  # its `to` calls `apply`
    names = (base.__name__ for base in cls.__mro__ if _package_of(base) == package)
    return next((_BY_BASE[package, name] for name in names if (package, name) in _BY_BASE), None)
