import copy
import dataclasses
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchferry import _C
from torchferry._adapters.lightning import MOVE_DATA_TO_DEVICE, MOVERS
from torchferry._support.rules import Answer, Opened
from torchferry._transfer.register import registered_rule_for
from torchferry.compat._containers import FLAT_SEQUENCES, adapt_mapping, adapt_sequence, attributes, by_attributes
from torchferry.compat._engine import (
    coalesce_tokenizer_output,
    engine_device,
    entering_known_batches,
    has_to,
    opening_with,
)
from torchferry.compat._originals import original


def _open_dataclass(obj: Any) -> Opened:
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

    return Opened(movable, build)


def _open(obj: object) -> Answer:
    if has_to(type(obj)):
        return _C.Handling.OWN_TO
    if dataclasses.is_dataclass(type(obj)):
        return _open_dataclass(obj)
    if isinstance(obj, Mapping):
        return adapt_mapping(obj, OrderedDict)
    if isinstance(obj, list | tuple | deque):
        return adapt_sequence(obj, list) if attributes(obj) else None
    if type(obj) is bytearray:
        return Opened([], lambda _: obj.copy())
    if isinstance(obj, Sequence) and not isinstance(obj, FLAT_SEQUENCES):
        return adapt_sequence(obj, list) or by_attributes(obj)
    return None


_POLICY = _C.Policy(opening_with(_open), deques=True, all_mappings=True, copies=_C.Copies.ALL)
_unregistered_rule_for = entering_known_batches(opening_with(_open))
# The same rules for `Prefetch`, which also enters what it can copy early, and what the user has registered.
PREFETCH_POLICY = _C.Policy(
    lambda cls, is_leaf: registered_rule_for(cls) or _unregistered_rule_for(cls, is_leaf),
    deques=True,
    all_mappings=True,
    copies=_C.Copies.ALL,
    names_are_keys=True,
)


def move_data_to_device(batch: Any, device: Any) -> Any:
    """Lightning's `move_data_to_device`: moves the tensors and objects with a `to` in collections and dataclasses.

    Returns new containers. On the CPU the values are final. An upload does not make the host wait: a pinned source is
    read after the caller's queued work, and the caller must leave it alone meanwhile. A cycle raises ValueError.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.compat.move_data_to_device([torch.ones(2)], "sim:0")[0].device
        device(type='sim', index=0)
    """
    if is_dynamo_compiling() and (traceable := original(MOVE_DATA_TO_DEVICE, *MOVERS)) is not None:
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
