"""The walk that torch.compile traces: built-in containers, with one `Tensor.to` for each tensor."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch

from torchferry import _C
from torchferry._arguments import Device, DType, SkipKeys, key_tuple

T = TypeVar("T")

MAX_DEPTH = 200
LEAVES = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    set,
    frozenset,
    torch.dtype,
    torch.device,
    torch.Size,
)

registered: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}


class _Walk:
    def __init__(
        self, device: Device, by_key: Mapping[Any, Any], non_blocking: bool | None, skip: tuple[Hashable, ...]
    ):
        self.device = torch.device(device)
        self.by_key = by_key
        # Only an upload to a back end with streams is safe without waiting.
        self.non_blocking = bool(non_blocking) and self.device.type in ("cuda", "xpu")
        self.skip = skip
        self.seen: list[tuple[Any, torch.dtype | None, Any]] = []
        self.replaced = 0  # the compiler cannot trace `is` between two containers, so changes are counted
        self.gave_up = False

    def move(self, obj: Any, dtype: torch.dtype | None, depth: int) -> Any:
        if isinstance(obj, LEAVES) or self.gave_up:
            return obj
        if not isinstance(obj, torch.Tensor):
            return self.move_once(obj, dtype, depth)
        moved = self.move_tensor(obj, dtype if obj.is_floating_point() else None, depth)
        if moved is not obj:
            self.replaced += 1
        return moved

    def move_tensor(self, tensor: torch.Tensor, dtype: torch.dtype | None, depth: int) -> Any:
        for original, its_dtype, moved in self.seen:
            if original is tensor and its_dtype == dtype:
                return moved
        moved = self.move_once(tensor, dtype, depth)
        self.seen.append((tensor, dtype, moved))
        return moved

    def move_once(self, obj: Any, dtype: torch.dtype | None, depth: int) -> Any:
        cls = type(obj)
        if cls in registered:
            flatten, unflatten = registered[cls]
            children, context = flatten(obj)
            values = self.move_all([(None, child) for child in children], False, dtype, depth)
            return obj if values is None else unflatten(values, context)
        if isinstance(obj, torch.Tensor):
            return obj.to(self.device, dtype=dtype, non_blocking=self.non_blocking)
        if cls in (list, tuple):  # not a deque, whose maxlen the compiler loses
            values = self.move_all([(None, item) for item in obj], False, dtype, depth)
            return obj if values is None else cls(values)
        if cls in (dict, OrderedDict, defaultdict):
            values = self.move_all(list(obj.items()), True, dtype, depth)
            if values is None:
                return obj
            moved: Any = defaultdict(obj.default_factory) if cls is defaultdict else cls()
            for key, value in zip(obj, values):  # noqa: B905
                moved[key] = value
            return moved
        if isinstance(obj, tuple) and hasattr(cls, "_fields") and ("to" in cls._fields or not hasattr(cls, "to")):
            values = self.move_all(list(zip(cls._fields, obj)), True, dtype, depth)  # noqa: B905
            return obj if values is None else cls(*values)
        self.gave_up = True
        return obj

    def move_all(self, entries: list[Any], keyed: bool, dtype: torch.dtype | None, depth: int) -> list[Any] | None:
        """The moved values, or None if all are the originals."""
        if depth >= MAX_DEPTH:
            self.gave_up = True
        values, replaced = [], self.replaced
        for key, value in entries:
            moved = value
            if not (keyed and key in self.skip) and not isinstance(value, LEAVES):
                moved = self.move(value, self.by_key.get(key, dtype) if keyed else dtype, depth + 1)
            values.append(moved)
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
    # Any other structure, and any error, is left to the engine at the price of a graph break.
    torch._dynamo.graph_break()
    return _C.to(obj, device, dtype, non_blocking, skip_keys, packed)
