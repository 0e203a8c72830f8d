"""Returns a dispatched model's outputs to the host without making the forward wait for them."""

import threading
from collections.abc import Hashable
from typing import Any

import torch

from torchferry import _C
from torchferry import _private_torch as private
from torchferry._move import to
from torchferry._offload.exchange import swap
from torchferry._offload.inventory import is_plain
from torchferry._transfer import Transfer, to_async

_PROPERTIES = ("device", "dtype", "is_cpu", "is_cuda", "layout", "ndim", "requires_grad", "shape")
_METHODS = ("__len__", "dim", "is_floating_point", "numel", "size")
_KNOWN_EARLY = frozenset(  # these need no values, so they do not wait
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES] + [getattr(torch.Tensor, name) for name in _METHODS]
)


class _Download:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.transfer: Transfer[list[torch.Tensor]]


class ArrivingTensor(torch.Tensor):
    """A CPU tensor whose download may be under way. The first use of its values waits, and makes it a plain tensor."""

    _ferry_arrival: tuple[_Download, int]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _KNOWN_EARLY:
            landed = [_land(leaf) for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            if any(landed):
                return func(*args, **kwargs)
        with private.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = private.tree_map_only(cls, _values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _values(tensor: ArrivingTensor) -> torch.Tensor:
    download, index = tensor._ferry_arrival
    return download.transfer.result()[index]


def _land(tensor: ArrivingTensor) -> bool:
    """Waits for the download, and turns `tensor` into a plain tensor. Returns False if another thread has done so."""
    arrival = vars(tensor).get("_ferry_arrival")
    if arrival is None:
        return False
    download, index = arrival
    results = download.transfer.result()
    with download.lock:
        if "_ferry_arrival" in vars(tensor):
            # Torch may still refer to the old tensor, which `other` becomes. It reads its values from the download.
            other = results[index].detach()
            swap(tensor, other)
            vars(other)["_ferry_arrival"] = vars(tensor).pop("_ferry_arrival")
    return True


def send_back(outputs: Any, device: torch.device, skip_keys: tuple[Hashable, ...]) -> Any:
    if device.type != "cpu":
        return to(outputs, device, skip_keys=skip_keys)
    download = _Download()
    sources: list[torch.Tensor] = []

    def defer(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not is_plain(leaf) or leaf.is_cpu or leaf.requires_grad:
            return to(leaf, device)
        arriving = private.make_wrapper_subclass(ArrivingTensor, leaf.shape, dtype=leaf.dtype, device=device)
        vars(arriving)["_ferry_arrival"] = (download, len(sources))
        sources.append(leaf)
        _C.forbid_memory(arriving, "A dispatched model's output has no memory before its first use. Call .cpu().")
        return arriving

    outputs = _C.map_leaves(outputs, defer, skip_keys)
    download.transfer = to_async(sources, device)
    return outputs
