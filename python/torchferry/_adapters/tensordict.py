"""TensorDicts, their lazy stacks, and tensorclasses."""

from typing import Any

import torch

from torchferry._C import Handling
from torchferry._support.library import Library, derives_from, package_of
from torchferry._support.rules import Answer, Opened, Opener, Rule

_BATCHES = "entering a TensorDict"
TENSORDICT = Library(
    "tensordict",
    {
        _BATCHES: [
            "tensordict:TensorDict._new_unsafe",
            "tensordict:LazyStackedTensorDict._td_dim_name",
            "tensordict:NonTensorData._from_tensordict",
            "tensordict:NonTensorData._is_non_tensor",
            "tensordict:NonTensorData._is_tensorclass",
        ]
    },
)


def _open_tensordict(batch: Any, target: torch.device | None, snapshot: bool) -> Opened:
    cls, children, device = type(batch), dict(batch._tensordict), target or batch.device
    keys, size, locked = list(children), batch.batch_size, batch.is_locked
    names = list(batch.names) if any(batch.names) else None

    def build(moved: list[Any]) -> Any:
        has_arrived = all(getattr(value, "device", device) == device for value in moved)  # not so under `skip_keys`
        # The public constructor would wait for the device.
        entries = dict(zip(keys, moved, strict=True))
        return cls._new_unsafe(entries, size, device if has_arrived else None, names, lock=locked, nested=False)

    return Opened(children, build, batch.device != device)


def _open_lazy_stack(stack: Any, target: torch.device | None, snapshot: bool) -> Answer:
    if not stack.tensordicts:
        return Handling.OWN_TO
    cls, dim, name, locked = type(stack), stack.stack_dim, stack._td_dim_name, stack.is_locked

    def build(members: list[Any]) -> Any:
        result = cls(*members, stack_dim=dim, stack_dim_name=name)
        return result.lock_() if locked else result

    return Opened(list(stack.tensordicts), build)


def _open_tensorclass(batch: Any, target: torch.device | None, snapshot: bool) -> Answer:
    device = target or batch.device
    if batch._is_non_tensor:  # such as a string among the entries

        def build_entry(kept: list[Any]) -> Any:
            result = batch.empty(device=device)
            result._non_tensordict["data"] = kept[0]
            return result

        return Opened([], build_entry, batch.device != device, kept={"data": batch.data})
    opener = _opener_for(type(batch._tensordict))
    inner = None if opener is None else opener(batch._tensordict, target, snapshot)
    if not isinstance(inner, Opened):
        return Handling.OWN_TO
    cls, others, build_inner, count = type(batch), dict(batch._non_tensordict), inner.build, len(inner.children)

    def build(moved: list[Any]) -> Any:
        fields = dict(zip(others, moved[count:], strict=True))
        return cls._from_tensordict(build_inner(moved[:count]), fields, safe=False)

    return Opened(inner.children, build, batch.device != device, others, kept=others)


def _opener_for(cls: type) -> Opener | None:
    if package_of(getattr(cls, "to", None)) != TENSORDICT.package:
        return None
    if getattr(cls, "_is_tensorclass", False):
        return _open_tensorclass
    if derives_from(cls, TENSORDICT.package, "LazyStackedTensorDict"):
        return _open_lazy_stack
    return _open_tensordict if derives_from(cls, TENSORDICT.package, "TensorDict") else None


def rule_for(cls: type, is_leaf: bool) -> Rule | None:
    if (opener := _opener_for(cls)) is None or not TENSORDICT.offers(_BATCHES, "Its own `to` moves it."):
        return None
    return Rule(Handling.OPEN, opener)
