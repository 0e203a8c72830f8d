"""How the drop-ins reach the engine."""

from typing import Any

import torch

from torchferry import _C
from torchferry._adapters.batches import Answer, adapter_for, as_its_own_to
from torchferry.compat._tokenizers import ordinary_entries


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


def known_parts(obj: Any, device: torch.device) -> Answer:
    """Enters an object whose `to` is known, so that its tensors can be copied before that method would run.

    It is rebuilt as that method would leave it. Any other `to` is called.
    """
    if not callable(getattr(obj, "to", None)):
        return None
    if (entries := ordinary_entries(obj)) is None:
        adapter = adapter_for(type(obj))
        return True if adapter is None else as_its_own_to(obj, adapter(obj, device, False))
    keys = list(entries)

    def build(moved: list[Any]) -> Any:
        obj.data = {**obj.data, **dict(zip(keys, moved, strict=True))}
        return obj.to(device)  # for its other values

    return entries, build
