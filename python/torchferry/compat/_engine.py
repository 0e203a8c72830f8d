"""How the drop-ins reach the engine."""

from collections.abc import Callable
from typing import Any

import torch

from torchferry import _C
from torchferry._adapters import library_rule_for
from torchferry._adapters.torch_geometric import in_place
from torchferry._adapters.transformers import is_tokenizer_output, ordinary_entries
from torchferry._support.rules import OWN_TO, Answer, Opened, Rule, RuleFor


def engine_device(device: Any) -> torch.device | None:
    """The device that `Tensor.to(device)` means, or None if only that call can tell what happens."""
    if not isinstance(device, torch.device | str | int):
        return None
    try:
        named = torch.device(device)
        # To torch, "cpu:0" is another device than "cpu", and is reached by a copy.
        return None if named.type == "cpu" and named.index is not None else _C.resolve(named)
    except (RuntimeError, TypeError, AssertionError):
        return None  # as in the originals, a device that is not there is an error only once a tensor goes to it


def has_to(obj: object) -> bool:
    return callable(getattr(obj, "to", None))


def opening_with(open_object: Callable[[Any], Answer]) -> RuleFor:
    """The rules of a policy under which `open_object` sees every object that is neither built in nor a tensor."""
    rule = Rule(_C.Handling.OPEN_BY_USER, lambda obj, device, snapshot: open_object(obj))
    return lambda cls, is_leaf: None if issubclass(cls, torch.Tensor) else rule


def _open_tokenizer_output(obj: Any, device: torch.device | None, snapshot: bool) -> Answer:
    if (entries := ordinary_entries(obj)) is None:
        return _C.Handling.OWN_TO
    keys = list(entries)

    def build(moved: list[Any]) -> Any:
        obj.data = {**obj.data, **dict(zip(keys, moved, strict=True))}
        return obj.to(device)  # for its other values

    return Opened(entries, build)


def entering_known_batches(others: RuleFor) -> RuleFor:
    """Rules that enter an object whose `to` is known, so that its tensors can be copied before that method would run.

    It is rebuilt as that method would leave it. Any other `to` is called, and a class without one is left to `others`.
    """

    def rule_for(cls: type, is_leaf: bool) -> Rule | None:
        if issubclass(cls, torch.Tensor) or not has_to(cls):
            return others(cls, is_leaf)
        if is_tokenizer_output(cls):
            return Rule(_C.Handling.OPEN, _open_tokenizer_output)
        return in_place(library_rule_for(cls, False)) or OWN_TO

    return rule_for


_PLAIN = _C.Policy(lambda cls, is_leaf: None, deques=False, all_mappings=False, copies=_C.Copies.NONE)


def coalesce_tokenizer_output(obj: Any, device: torch.device | None, non_blocking: bool) -> None:
    """Ahead of `obj.to(device)`, moves in one transfer the ordinary tensors that it would move one by one.

    That call then finds them in place, and treats all else in its own way.
    """
    if device is None or (chosen := ordinary_entries(obj)) is None:
        return
    pinned = _C.PinnedRead.IN_STREAM_ORDER if non_blocking else _C.PinnedRead.AFTER_QUEUED_WORK
    moved = _C.move_by_policy(chosen, device, _PLAIN, lambda tensor: tensor.to(device), pinned, False, None)
    obj.data = {**obj.data, **moved}
