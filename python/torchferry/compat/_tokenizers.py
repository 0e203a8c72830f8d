"""transformers' BatchEncoding and BatchFeature, whose `to` works in place and copies one tensor at a time."""

import functools
from typing import Any

import torch

from torchferry import _C


@functools.cache
def _enters_lists(cls: type) -> bool:
    """Only some versions of BatchFeature move the tensors in a list."""
    probe: Any = cls({"values": [torch.empty(0, device="cpu")]})
    return bool(probe.to("meta")["values"][0].is_meta)


def _library_class(obj: object) -> type | None:
    """Returns BatchEncoding or BatchFeature if the object uses that class's `to`, and otherwise None."""
    owner = next((base for base in type(obj).__mro__ if "to" in vars(base)), object)
    is_known = owner.__name__ in ("BatchEncoding", "BatchFeature") and owner.__module__.startswith("transformers.")
    return owner if is_known and "to" not in vars(obj) else None


def _is_ordinary(value: object) -> bool:
    return type(value) is torch.Tensor and "to" not in vars(value)


def ordinary_entries(obj: Any) -> dict[str, Any] | None:
    """The ordinary tensors, and lists of them, that the `to` of tokenizer output would move; else None."""
    if (owner := _library_class(obj)) is None:
        return None
    lists = (list, tuple) if owner.__name__ == "BatchFeature" and _enters_lists(owner) else ()
    return {
        key: value
        for key, value in obj.data.items()
        if _is_ordinary(value) or (type(value) in lists and all(map(_is_ordinary, value)))
    }


def coalesce_tokenizer_output(obj: Any, device: torch.device | None, non_blocking: bool) -> None:
    """Ahead of `obj.to(device)`, moves in one transfer the ordinary tensors that it would move one by one.

    That call then finds them in place, and treats all else in its own way.
    """
    if device is None or (chosen := ordinary_entries(obj)) is None:
        return
    pinned = _C.PinnedRead.IN_STREAM_ORDER if non_blocking else _C.PinnedRead.AFTER_QUEUED_WORK
    moved = _C.move_by_policy(chosen, device, _POLICY, lambda tensor: tensor.to(device), pinned, False, None)
    obj.data = {**obj.data, **moved}


_POLICY = _C.Policy(
    own_to=_C.OwnTo.IGNORED, deques=False, all_mappings=False, copies=_C.Copies.NONE, adapter=lambda obj: None
)
