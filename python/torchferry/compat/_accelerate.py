import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torchferry import _C
from torchferry._adapters.accelerate import MOVERS, SEND_TO_DEVICE
from torchferry._support.arguments import SkipKeys
from torchferry._support.rules import Answer
from torchferry.compat._containers import adapt_mapping, adapt_sequence, attributes
from torchferry.compat._engine import (
    coalesce_tokenizer_output,
    engine_device,
    entering_known_batches,
    has_to,
    opening_with,
)
from torchferry.compat._originals import original


def _open(obj: object) -> Answer:
    if has_to(obj):
        return _C.Handling.OWN_TO
    if isinstance(obj, list | tuple):
        return adapt_sequence(obj, iter) if attributes(obj) else None
    return adapt_mapping(obj, dict) if isinstance(obj, Mapping) else None


_POLICY = _C.Policy(opening_with(_open), deques=False, all_mappings=True, copies=_C.Copies.ALL)
_PREFETCH_POLICY = _C.Policy(
    entering_known_batches(opening_with(_open)), deques=False, all_mappings=True, copies=_C.Copies.ALL
)


def _spelled_out(device: Any) -> Any:
    """The device as accelerate passes it to a `to` method."""
    if isinstance(device, int):
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is not None and accelerator.type != "cuda":
            return "hpu" if accelerator.type == "hpu" else f"{accelerator.type}:{device}"
    return "npu:0" if isinstance(device, str) and device == "npu" else device


def _is_host(device: Any) -> bool:
    if isinstance(device, torch.Tensor):
        device = device.device
    if isinstance(device, torch.device):
        return device.type == "cpu"
    return isinstance(device, str) and device.startswith("cpu")


def _is_class_with_method(obj: object) -> bool:
    """Whether `obj.to` needs an instance, as that of the class `torch.nn.ReLU` does."""
    if not isinstance(obj, type):
        return False
    to = inspect.getattr_static(obj, "to", None)
    return not (isinstance(to, staticmethod) or inspect.ismethod(getattr(obj, "to", None)))


def _call_to(obj: Any, device: Any, target: torch.device | None, non_blocking: bool) -> Any:
    if _is_class_with_method(obj):
        return obj
    coalesce_tokenizer_output(obj, target, non_blocking)
    try:
        return obj.to(device, non_blocking=non_blocking)
    except TypeError:
        return obj.to(device)


class Uploads:
    """Moves a prepared loader's batches as `send_to_device` would, from copies that have started early."""

    def __init__(
        self, device: torch.device, depth: int, non_blocking: bool, exposed: bool, totals: _C.PrefetchTotals
    ) -> None:
        call_to = functools.partial(
            _call_to, device=device, target=device, non_blocking=non_blocking and not _is_host(device)
        )
        request = _C.Request(device, None, (), False).with_policy(_PREFETCH_POLICY, call_to)
        self._mover = _C.Mover(request, depth, totals)
        self._exposed = exposed

    def hold(self, batch: Any, offer: bool) -> "HeldBatch":
        """With `offer`, the copy starts now. A batch from the hand-off needs none."""
        if offer:
            self._mover.offer(batch)
        return HeldBatch(functools.partial(self._mover.move, batch, self._exposed))


class HeldBatch:
    """Takes the place of a batch from when accelerate loads it, a step early, until it sends it to the device."""

    def __init__(self, move: Callable[[], Any]) -> None:
        self._move = move

    def to(self, device: object, non_blocking: bool = False) -> Any:
        return self._move()


def send_to_device(tensor: Any, device: Any, non_blocking: bool = False, skip_keys: SkipKeys = None) -> Any:
    """accelerate's `send_to_device`: moves the tensors and objects with a `to` in nested lists, tuples and mappings.

    Returns new containers. On the CPU the values are final, whatever `non_blocking` says. An upload from pageable
    memory never waits for compute. A pinned source is read after the caller's queued work. With `non_blocking` the host
    does not wait for that, and the caller must leave the source alone meanwhile. A cycle raises ValueError.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.compat.send_to_device({"x": torch.ones(2)}, "sim:0")["x"].device
        device(type='sim', index=0)
    """
    if type(tensor) is HeldBatch:  # its batch may be None, which the walk would take for a `to` that works in place
        return tensor.to(device)
    non_blocking = non_blocking and not _is_host(device)
    if is_dynamo_compiling() and (traceable := original(SEND_TO_DEVICE, MOVERS)) is not None:
        return traceable(tensor, device, non_blocking, skip_keys)
    device = _spelled_out(device)
    target = engine_device(device)
    call_to = functools.partial(_call_to, device=device, target=target, non_blocking=non_blocking)
    pinned = _C.PinnedRead.IN_STREAM_ORDER if non_blocking else _C.PinnedRead.AFTER_QUEUED_WORK
    return _C.move_by_policy(tensor, target, _POLICY, call_to, pinned, False, skip_keys)
