"""What people use instead, each in its fastest form whose result is safe to use."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torchferry._adapters.torch.distributed import RECURSIVE_TO

Move = Callable[[Any], Any]

_MODULES = {
    "accelerate": ("accelerate.utils",),
    "Lightning": ("lightning.fabric.utilities.apply_func", "lightning_fabric.utilities.apply_func"),
    "DDP": ("torch.distributed.utils",),
    "tensordict": ("tensordict",),
    "timm": ("timm.data.loader",),
}


@functools.cache
def installed(peer: str) -> ModuleType | None:
    for name in _MODULES[peer]:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return None


def versions() -> dict[str, str]:
    modules = {peer: module for peer in _MODULES if (module := installed(peer))}
    return {
        peer: str(importlib.import_module(module.__name__.partition(".")[0]).__version__)
        for peer, module in modules.items()
    }


def _by_hand(accelerator: torch.device, target: torch.device) -> Move:
    def send(batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            return batch.to(target, non_blocking=True)
        if isinstance(batch, dict):
            return {key: send(child) for key, child in batch.items()}
        return [send(child) for child in batch]

    def fetch(batch: Any) -> Any:
        moved = send(batch)
        torch.accelerator.current_stream(accelerator).synchronize()
        return moved

    return send if target == accelerator else fetch


def movers(accelerator: torch.device, target: torch.device) -> dict[str, Move]:
    """The peers that take any nested batch. The loop by hand leaves its downloads in pinned memory."""
    up = target == accelerator
    moves = {"by hand": _by_hand(accelerator, target)}
    if accelerate := installed("accelerate"):
        send_to_device = accelerate.send_to_device
        moves["accelerate"] = lambda batch: send_to_device(batch, target, non_blocking=up)
    if lightning := installed("Lightning"):
        move_data_to_device = lightning.move_data_to_device
        moves["Lightning"] = lambda batch: move_data_to_device(batch, target)
    if ddp := installed("DDP"):
        recursive_to = getattr(ddp, RECURSIVE_TO)
        moves["DDP"] = lambda batch: recursive_to(batch, target, up)[0]
    return moves


def as_tensordict(tensors: list[torch.Tensor]) -> Any:
    """The same tensors in a flat TensorDict, or None. Building it is not part of tensordict's time."""
    tensordict = installed("tensordict")
    return tensordict and tensordict.TensorDict({str(index): tensor for index, tensor in enumerate(tensors)})
