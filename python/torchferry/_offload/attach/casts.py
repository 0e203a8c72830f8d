"""`to`, `half` and their like, on an offloaded model."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import nn

from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.tables import tensors_in
from torchferry._offload.weights import parts
from torchferry._offload.weights.placeholder import OffloadedWeight

Convert = Callable[[torch.Tensor], torch.Tensor]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of dimensions


def _changes_memory_format(function: Convert, tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.dim() not in _CHANNELS_LAST:
        return False
    probes = {
        one: torch.empty((2,) * tensor.dim(), dtype=tensor.dtype, device=tensor.device, memory_format=one)
        for one in (torch.contiguous_format, _CHANNELS_LAST[tensor.dim()])
        if tensor.is_contiguous(memory_format=one)  # both hold if some sizes are 1
    }
    return bool(probes) and not any(function(probe).is_contiguous(memory_format=one) for one, probe in probes.items())


def _in_place_of_moving(
    function: Convert, devices: set[torch.device], outcome: Callable[..., torch.Tensor], tensor: torch.Tensor
) -> torch.Tensor:
    """What `function` gives, but a tensor on one of `devices` only takes the dtype."""
    return tensor.to(outcome(tensor.device, tensor.dtype).dtype) if tensor.device in devices else function(tensor)


def convert(attachment: Attachment, module: nn.Module, function: Convert, recurse: bool = True) -> nn.Module:
    """Replaces `_apply`, which `to` and `half` call. It casts, and moves only what is on other devices."""
    outcome = functools.cache(
        lambda device, dtype, convert=function: convert(torch.empty(0, device=device, dtype=dtype))
    )
    casts, in_place, others = [], [], []
    keeps_a_format, stays_on = False, None
    for table, name, tensor in tensors_in(module, recurse):
        target = outcome(tensor.device, tensor.dtype)
        if target.device != tensor.device and tensor.device in attachment.devices:
            stays_on = tensor.device
            target = target.new_empty(0, device=tensor.device)
        reformats = _changes_memory_format(function, tensor)
        if reformats and (isinstance(tensor, OffloadedWeight) or id(tensor) in attachment.with_parts):
            reformats, keeps_a_format = False, True
        if (target.device, target.dtype) == (tensor.device, tensor.dtype) and not reformats:
            continue
        if id(tensor) in attachment.with_parts:
            raise RuntimeError(
                f"A {type(tensor).__name__} in an offloaded model cannot be cast. Call torchferry.restore(model) first."
            )
        if isinstance(tensor, OffloadedWeight):
            casts.append((tensor, target.dtype))
        elif id(tensor) in attachment.placed and not isinstance(tensor, nn.Parameter):
            in_place.append(tensor)  # the attachment would keep a replaced buffer on the device
        else:
            others.append((table, name))
    if stays_on is not None:  # trainers and pipelines move any model that they are given
        warnings.warn(
            f"An offloaded model stays on {stays_on}. To move it, call torchferry.restore(model) first.", stacklevel=3
        )
        function = functools.partial(_in_place_of_moving, function, attachment.devices, outcome)
    if keeps_a_format:
        warnings.warn(
            "Streamed weights keep their memory format. Change it before you offload the model.", stacklevel=3
        )
    for placeholder, dtype in casts:
        placeholder.cast_in_place(dtype)
    for buffer in in_place:
        buffer.data = function(buffer)
    if others:
        parts.convert_in_tables(others, function)
    return module
