"""Copying, saving and loading the state of an offloaded model."""

import copy
import operator
import threading
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters import transformers
from torchferry._adapters.torch.dynamo import COMPILED_CALL
from torchferry._adapters.torch.modules import SAVE_TO_STATE_DICT, TABLES, loads_by_assigning
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.weights.placeholder import CPU, OffloadedWeight, real_form
from torchferry._offload.weights.weight import StreamedWeight


def copy_submodule(attachment: Attachment, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Serves as a submodule's `__deepcopy__`. The copy is an ordinary module on the device."""
    result = memo[id(module)] = object.__new__(type(module))
    attributes = attachment.own_attributes(module)
    attributes.pop(COMPILED_CALL, None)  # it calls the original
    vars(result).update(copy.deepcopy(attributes, memo))
    return result


def _is_on_disk(tensor: torch.Tensor) -> bool:
    weight = tensor._ferry_value.base if isinstance(tensor, OffloadedWeight) else None
    return isinstance(weight, StreamedWeight) and weight.streamer.kept_in(weight.index) == _C.KeptIn.DISK


def save_real_weights(
    attachment: Attachment, module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    """Replaces `_save_to_state_dict`, so that the module's own code and the user's hooks see real weights."""

    def on_host(tensor: Any) -> Any:
        if keep_vars or not (id(tensor) in attachment.streamed or isinstance(tensor, OffloadedWeight)):
            return tensor
        is_plain = id(tensor) not in attachment.with_parts
        if is_plain and threading.get_ident() in attachment.saving_threads and _is_on_disk(tensor):
            return torch.empty_like(tensor._ferry_value.select(tensor._ferry_value.base.like))
        if attachment.exceeds_host_memory and _is_on_disk(tensor):
            return tensor  # PEFT asks for the whole state dict to pick an adapter from it
        return real_form(tensor, lambda part: part._ferry_value.select(part._ferry_value.base.share()), CPU)

    twin = object.__new__(type(module))
    vars(twin).update(attachment.own_attributes(module))
    for name in TABLES:
        vars(twin)[name] = {key: on_host(tensor) for key, tensor in vars(twin)[name].items()}
    getattr(twin, SAVE_TO_STATE_DICT)(destination, prefix, keep_vars)


def save_pretrained(attachment: Attachment, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces that of a transformers model, so that only one shard's weights are read from disk at a time."""

    def fetch(name: str) -> torch.Tensor:
        values: torch.Tensor = operator.attrgetter(name)(model).on_host()
        return values

    try:
        attachment.saving_threads.add(threading.get_ident())
        return transformers.save_shard_by_shard(model, fetch, *args, **kwargs)
    finally:
        attachment.saving_threads.discard(threading.get_ident())


def check_load(
    attachment: Attachment, module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Stops `load_state_dict(assign=True)` before it has changed anything."""
    for name, tensor in module.state_dict(keep_vars=True).items() if loads_by_assigning(metadata) else ():
        if prefix + name in state and id(tensor) in attachment.placed:
            raise RuntimeError(
                f"{name!r} is offloaded, and cannot load with assign=True. Call torchferry.restore(model) first."
            )
