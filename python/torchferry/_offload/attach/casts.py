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

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of dimensions


def _changes_memory_format(function: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.dim() not in _CHANNELS_LAST:
        return False
    probes = {
        one: torch.empty((2,) * tensor.dim(), dtype=tensor.dtype, device=tensor.device, memory_format=one)
        for one in (torch.contiguous_format, _CHANNELS_LAST[tensor.dim()])
        if tensor.is_contiguous(memory_format=one)  # both hold if some sizes are 1
    }
    return bool(probes) and not any(function(probe).is_contiguous(memory_format=one) for one, probe in probes.items())


def convert(
    attachment: Attachment, module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
) -> nn.Module:
    """Replaces `_apply`, which `to` and `half` call. It allows casts, and moves from other devices."""
    outcome = functools.cache(lambda device, dtype: function(torch.empty(0, device=device, dtype=dtype)))
    casts, in_place, others = [], [], []
    keeps_a_format = False
    for table, name, tensor in tensors_in(module, recurse):
        target = outcome(tensor.device, tensor.dtype)
        if target.device != tensor.device and tensor.device in attachment.devices:
            raise RuntimeError(
                f"An offloaded model cannot be moved, here from {tensor.device} to {target.device}. "
                "Call torchferry.restore(model) first."
            )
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
