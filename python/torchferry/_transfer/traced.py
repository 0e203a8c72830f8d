"""The walk that torch.compile traces: built-in containers, with one `Tensor.to` per tensor."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from torchferry import _C
from torchferry._adapters.torch.dynamo import graph_break, has_attributes
from torchferry._support.arguments import Device, DType, SkipKeys, key_tuple
from torchferry._transfer.register import with_functions

T = TypeVar("T")

_PYTHON_LEAVES = (type(None), int, float, complex, str, bytes, range, slice, set, frozenset)
_LEAVES = (*_PYTHON_LEAVES, torch.dtype, torch.device, torch.Size)


def _is_named_tuple(cls: Any) -> bool:
    """A named tuple with a method `to` does not count, because that method moves it."""
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and ("to" in cls._fields or not hasattr(cls, "to"))


class _Walk:
    def __init__(
        self, device: Device, by_key: Mapping[Any, Any], non_blocking: bool | None, skip: tuple[Hashable, ...]
    ):
        self.device = torch.device(device)
        self.by_key = by_key
        # Only an upload to a back end with streams is safe without waiting.
        self.non_blocking = bool(non_blocking) and self.device.type in ("cuda", "xpu")
        self.skip = skip
        self.seen: dict[torch.Tensor, dict[torch.dtype | None, Any]] = {}
        self.replaced = 0  # the compiler cannot trace `is` between two containers, so moved tensors are counted
        self.gave_up = False  # on meeting an object that only the C++ walk can rebuild

    def move(self, obj: Any, dtype: torch.dtype | None, depth: int) -> Any:
        if isinstance(obj, _LEAVES) or self.gave_up:
            return obj
        if not isinstance(obj, torch.Tensor):
            return self.move_by_class(obj, dtype, depth)
        moved = self.move_tensor(obj, dtype if obj.is_floating_point() else None, depth)
        if moved is not obj:
            self.replaced += 1
        return moved

    def move_tensor(self, tensor: torch.Tensor, dtype: torch.dtype | None, depth: int) -> Any:
        results = self.seen.setdefault(tensor, {})
        if dtype not in results:
            results[dtype] = self.move_by_class(tensor, dtype, depth)
        return results[dtype]

    def move_by_class(self, obj: Any, dtype: torch.dtype | None, depth: int) -> Any:
        cls = type(obj)
        if cls in with_functions:
            flatten, unflatten = with_functions[cls]
            children, context = flatten(obj)
            values = self.move_items(None, children, dtype, depth)
            return obj if values is None else unflatten(values, context)
        if isinstance(obj, torch.Tensor):
            return obj.to(self.device, dtype=dtype, non_blocking=self.non_blocking)
        if cls in (list, tuple):  # not a deque, whose maxlen the compiler loses
            values = self.move_items(None, obj, dtype, depth)
            return obj if values is None else cls(values)
        if cls in (dict, defaultdict) or (cls is OrderedDict and not has_attributes(obj)):
            values = self.move_items(list(obj), obj.values(), dtype, depth)
            if values is None:
                return obj
            moved: Any = defaultdict(obj.default_factory) if cls is defaultdict else cls()
            for key, value in zip(obj, values):  # noqa: B905
                moved[key] = value
            return moved
        if _is_named_tuple(cls) and not (cls.__dictoffset__ and has_attributes(obj)):
            values = self.move_items(cls._fields, obj, dtype, depth)
            return obj if values is None else cls._make(values)
        self.gave_up = True
        return obj

    def move_items(self, keys: Any, items: Iterable[Any], dtype: torch.dtype | None, depth: int) -> list[Any] | None:
        """Returns the moved items, or None if none has changed. `keys` is None for a sequence."""
        if depth >= _C.MAX_DEPTH:
            self.gave_up = True
        values, replaced = [], self.replaced
        for index, item in enumerate(items):
            if keys is None:
                item = self.move(item, dtype, depth + 1)
            elif keys[index] not in self.skip:
                item = self.move(item, self.by_key.get(keys[index], dtype), depth + 1)
            values.append(item)
        return values if self.replaced > replaced else None


def traced_to(obj: T, device: Device, dtype: DType, non_blocking: bool | None, skip_keys: SkipKeys, packed: bool) -> T:
    by_key = dtype if isinstance(dtype, Mapping) else {}
    everywhere = None if isinstance(dtype, Mapping) else dtype
    walk = _Walk(device, by_key, non_blocking, key_tuple(skip_keys))
    for cast in (everywhere, *by_key.values()):
        if cast is not None and not (isinstance(cast, torch.dtype) and cast.is_floating_point):
            walk.gave_up = True
    moved: T = walk.move(obj, everywhere, 0)
    if not walk.gave_up:
        return moved
    graph_break()  # the C++ walk moves any other structure, and raises the error for a bad argument
    return _C.to(obj, device, dtype, non_blocking, skip_keys, packed, False)
