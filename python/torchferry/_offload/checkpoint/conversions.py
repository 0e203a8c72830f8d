"""Gives a library a checkpoint's tensors without their values, to rename, fuse and split as it does when it loads."""

import contextlib
import threading

import torch
from torch import nn

from torchferry._adapters import transformers
from torchferry._offload.checkpoint.contents import Contents, NotATensorError
from torchferry._offload.checkpoint.deferred import DeferredTensor, defer
from torchferry._offload.checkpoint.recipe import Recipe

library_lock = threading.RLock()  # held while a library's functions are patched


def is_converted_on_load(model: nn.Module) -> bool:
    return transformers.is_model(model) and transformers.converts_on_load()


def deferred_state(contents: Contents, skip_unreadable: bool = False) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    for key in contents.makers:
        with contextlib.suppress(NotATensorError, *((OSError, ValueError) if skip_unreadable else ())):
            state[key] = defer(contents.recipe(key))
    return state


def convert(model: nn.Module, contents: Contents, skip_unreadable: bool) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Returns the recipes by the model's names, and for the tensors that could not be made, the reasons."""
    with library_lock:
        loaded, failures = transformers.convert(model, deferred_state(contents, skip_unreadable))
    return {name: tensor.recipe for name, tensor in loaded.items() if isinstance(tensor, DeferredTensor)}, failures
