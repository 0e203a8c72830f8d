from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from torchferry import _C
from torchferry._adapters.torch.batches import open_packed_sequence
from torchferry._adapters.torch.distributed import KEEP_UNCHANGED_CONTAINERS, MOVERS, RECURSIVE_TO
from torchferry._support.rules import Answer, Opened
from torchferry.compat._containers import adapt_mapping, adapt_sequence, attributes, is_named_tuple
from torchferry.compat._engine import (
    engine_device,
    opening_with,
)
from torchferry.compat._originals import original


def _open_packed(packed: PackedSequence) -> Opened:
    """As under its own `to`, it stays the same object if its data does."""
    opened = open_packed_sequence(packed, None, False)
    return Opened(opened.children, lambda moved: packed if moved[0] is packed.data else opened.build(moved))


def _open(obj: Any) -> Answer:
    if isinstance(obj, PackedSequence):
        return _C.Handling.OWN_TO if type(obj).to is not PackedSequence.to else _open_packed(obj)
    if is_named_tuple(obj):
        return adapt_sequence(obj, list) if attributes(obj) else None
    if isinstance(obj, list | tuple):  # a subclass comes back as its base
        return Opened(list(obj), list if isinstance(obj, list) else tuple)
    return adapt_mapping(obj, iter) if isinstance(obj, dict) else None


_COPIES = _C.Copies.NONE if KEEP_UNCHANGED_CONTAINERS else _C.Copies.NON_EMPTY
_POLICY = _C.Policy(opening_with(_open), deques=False, all_mappings=False, copies=_COPIES)


def _move(inputs: Any, device: torch.device, side_stream: bool) -> Any:
    if is_dynamo_compiling() and (traceable := original(RECURSIVE_TO, MOVERS)) is not None:
        return traceable(inputs, device, side_stream)[0]

    def call_to(obj: Any) -> Any:
        tensor = obj.data if isinstance(obj, PackedSequence) else obj
        return obj if tensor.device == device else obj.to(device)

    pinned = _C.PinnedRead.AFTER_QUEUED_WORK
    return _C.move_by_policy(inputs, engine_device(device), _POLICY, call_to, pinned, bool(side_stream), None)


def recursive_to(inputs: Any, target_device: torch.device, use_side_stream_for_tensor_copies: bool) -> Any:
    """DDP's `_recursive_to`: moves only the tensors and packed sequences in nested tuples, lists and dicts.

    Returns `(moved,)` for a tensor or a packed sequence, and `[moved]` otherwise. With the flag, pageable CPU inputs
    are copied on a side stream while earlier compute runs. For a pinned source the host first waits for its queued
    work, which may still be writing there. Every source may be overwritten on return. A cycle raises ValueError.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.compat.recursive_to(torch.ones(2), torch.device("sim:0"), True)[0].device
        device(type='sim', index=0)
    """
    moved = _move(inputs, target_device, use_side_stream_for_tensor_copies)
    return (moved,) if isinstance(inputs, torch.Tensor | PackedSequence) else [moved]


def to_kwargs(
    inputs: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    target_device: torch.device,
    use_side_stream_for_tensor_copies: bool,
) -> tuple[tuple[Any, ...], tuple[dict[str, Any], ...]]:
    """DDP's `_to_kwargs`: moves both as `recursive_to` does. Returns `((inputs,), (kwargs,))`, or `((), ())` for none.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.compat.to_kwargs((torch.ones(1),), {"scale": 2}, torch.device("sim:0"), True)
        (((tensor([1.], device='sim:0'),),), ({'scale': 2},))
    """
    if not inputs and not kwargs:
        return (), ()
    args, keywords = _move((inputs or (), kwargs or {}), target_device, use_side_stream_for_tensor_copies)
    return (args,), (keywords,)
