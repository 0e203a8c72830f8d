from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from torchferry import _C
from torchferry._adapters.batches import Answer
from torchferry.compat._containers import adapt_mapping, adapt_sequence, attributes, is_named_tuple
from torchferry.compat._originals import original
from torchferry.compat._policy import engine_device

MODULE = "torch.distributed.utils"


def _adapt_packed(packed: PackedSequence) -> Answer:
    if type(packed).to is not PackedSequence.to:
        return True

    def build(moved: list[Any]) -> PackedSequence:
        data, *indices = moved
        return packed if data is packed.data else type(packed)(data, packed.batch_sizes, *indices)

    return [packed.data, packed.sorted_indices, packed.unsorted_indices], build


def _adapt(obj: Any) -> Answer:
    if isinstance(obj, PackedSequence):
        return _adapt_packed(obj)
    if is_named_tuple(obj):
        return adapt_sequence(obj, list) if attributes(obj) else None
    if isinstance(obj, list | tuple):  # a subclass comes back as its base
        return list(obj), list if isinstance(obj, list) else tuple
    return adapt_mapping(obj, iter) if isinstance(obj, dict) else None


# Before 2.14, torch rebuilds a container even if nothing in it moves.
_COPIES = _C.Copies.NONE if torch.__version__ >= "2.14.0.dev" else _C.Copies.NON_EMPTY
_POLICY = _C.Policy(own_to=_C.OwnTo.IGNORED, deques=False, all_mappings=False, copies=_COPIES, adapter=_adapt)


def _move(inputs: Any, device: torch.device, side_stream: bool) -> Any:
    if is_dynamo_compiling() and (traceable := original("_recursive_to", MODULE)) is not None:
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

    >>> import torch, torchferry as ferry
    >>> ferry.compat.to_kwargs((torch.ones(1),), {"scale": 2}, torch.device("sim:0"), True)
    (((tensor([1.], device='sim:0'),),), ({'scale': 2},))
    """
    if not inputs and not kwargs:
        return (), ()
    args, keywords = _move((inputs or (), kwargs or {}), target_device, use_side_stream_for_tensor_copies)
    return (args,), (keywords,)
