import copy
import dataclasses
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchferry import _C
from torchferry._adapters.batches import Answer, Parts
from torchferry.compat._containers import FLAT_SEQUENCES, adapt_mapping, adapt_sequence, attributes, by_attributes
from torchferry.compat._originals import original
from torchferry.compat._policy import engine_device, known_parts
from torchferry.compat._tokenizers import coalesce_tokenizer_output

MODULES = ("lightning.fabric.utilities.apply_func", "lightning_fabric.utilities.apply_func")


def _adapt_dataclass(obj: Any) -> Parts:
    """Only the fields that `__init__` takes are moved. Other attributes are deep copies, and caches are dropped."""
    fields = [field for field in dataclasses.fields(obj) if hasattr(obj, field.name)]
    values = {field.name: getattr(obj, field.name) for field in fields}
    movable = {field.name: values[field.name] for field in fields if field.init}

    def build(moved: list[Any]) -> Any:
        try:
            result = copy.deepcopy(obj, {id(value): value for value in values.values()})
        except Exception:  # such as for a lock, or a tensor inside an autograd graph
            result = copy.copy(obj)
        for name, value in (values | dict(zip(movable, moved, strict=True))).items():
            try:
                setattr(result, name, value)
            except dataclasses.FrozenInstanceError:
                object.__setattr__(result, name, value)
        for name in attributes(result):
            if name not in values and isinstance(getattr(type(obj), name, None), cached_property):
                del vars(result)[name]
        return result

    return movable, build


def _adapt(obj: object) -> Answer:
    if dataclasses.is_dataclass(type(obj)):
        return _adapt_dataclass(obj)
    if isinstance(obj, Mapping):
        return adapt_mapping(obj, OrderedDict)
    if isinstance(obj, list | tuple | deque):
        return adapt_sequence(obj, list) if attributes(obj) else None
    if type(obj) is bytearray:
        return [], lambda _: obj.copy()
    if isinstance(obj, Sequence) and not isinstance(obj, FLAT_SEQUENCES):
        return adapt_sequence(obj, list) or by_attributes(obj)
    return None


_POLICY = _C.Policy(own_to=_C.OwnTo.OF_CLASS, deques=True, all_mappings=True, copies=_C.Copies.ALL, adapter=_adapt)


def prefetch_policy(device: torch.device) -> _C.Policy:
    """The same rules for `Prefetch`, which also enters what it can copy early, and what the user has registered."""

    def adapt(obj: Any) -> Answer:
        return known_parts(obj, device) if callable(getattr(type(obj), "to", None)) else _adapt(obj)

    return _C.Policy(
        own_to=_C.OwnTo.IGNORED, deques=True, all_mappings=True, copies=_C.Copies.ALL, adapter=adapt, registered=True
    )


def move_data_to_device(batch: Any, device: Any) -> Any:
    """Lightning's `move_data_to_device`: moves the tensors and objects with a `to` in collections and dataclasses.

    Returns new containers. On the CPU the values are final. An upload does not make the host wait: a pinned source is
    read after the caller's queued work, and the caller must leave it alone meanwhile. A cycle raises ValueError.

    >>> import torch, torchferry as ferry
    >>> ferry.compat.move_data_to_device([torch.ones(2)], "sim:0")[0].device
    device(type='sim', index=0)
    """
    if is_dynamo_compiling() and (traceable := original("move_data_to_device", *MODULES)) is not None:
        return traceable(batch, device)
    if isinstance(device, str):
        device = torch.device(device)
    target = engine_device(device)
    non_blocking = isinstance(device, torch.device) and device.type not in ("cpu", "mps")

    def call_to(obj: Any) -> Any:
        if non_blocking and isinstance(obj, torch.Tensor):
            return obj.to(device, non_blocking=True)
        coalesce_tokenizer_output(obj, target, non_blocking=False)
        return obj.to(device)

    pinned = _C.PinnedRead.IN_STREAM_ORDER if non_blocking else _C.PinnedRead.AFTER_QUEUED_WORK
    return _C.move_by_policy(batch, target, _POLICY, call_to, pinned, False, None)
