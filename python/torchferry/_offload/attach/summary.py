"""What an offloaded model says when it is printed, or runs out of memory."""

from collections import Counter

import torch
from torch import nn

from torchferry import _C
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.tables import tensors_in
from torchferry._offload.weights import parts
from torchferry._offload.weights.placeholder import CPU, OffloadedWeight
from torchferry._offload.weights.weight import StreamedWeight, WeightCopy


def _whereabouts(weight: StreamedWeight | WeightCopy | None) -> str:
    if isinstance(weight, StreamedWeight):
        destination = weight.streamer.kept_in(weight.index)
        return {_C.KeptIn.PINNED: "pinned", _C.KeptIn.DISK: "on disk"}.get(destination, "in pageable memory")
    return "in pageable memory" if weight is not None and weight.device == CPU else "resident"


def describe(attachment: Attachment, module: nn.Module) -> str:
    """Replaces `extra_repr`, so that printing the model says where its weights are."""
    sizes = Counter({"resident": 0, "pinned": 0, "on disk": 0})
    seen: set[object] = set()
    for *_, tensor in tensors_in(module):
        for part in (tensor, *(parts.inner_tensors(tensor) if id(tensor) in attachment.with_parts else ())):
            weight = part._ferry_value.base if isinstance(part, OffloadedWeight) else None
            if not parts.is_wrapper(part) and (key := weight or id(part)) not in seen:
                seen.add(key)
                sizes[_whereabouts(weight)] += part.numel() * part.element_size()
    summary = ", ".join(f"{_mebibytes(size)} {where}" for where, size in sizes.items())
    devices = " and ".join(sorted(map(str, attachment.devices)))
    lines = [type(module).extra_repr(module), f"offloaded to {devices}: {summary}", _describe_traffic(attachment)]
    return "\n".join(filter(None, lines))


def _mebibytes(size: float) -> str:
    return f"{size / (1 << 20):,.2f} MiB"


def _describe_traffic(attachment: Attachment) -> str:
    traffic = attachment.streamer.traffic()
    if traffic.forwards == 0 or not attachment.streamer.has_slots:
        return f"moves up to {_mebibytes(sum(weight.like.nbytes for weight in attachment.weights))} per forward"
    text = f"has moved {_mebibytes(traffic.bytes / traffic.forwards)} per forward, over {traffic.forwards:,}"
    routed = traffic.hits + traffic.misses
    return f"{text}; the hit rate of the cache of experts is {traffic.hits / routed:.0%}" if routed else text


def explain_out_of_memory(attachment: Attachment, error: torch.OutOfMemoryError) -> None:
    held, device = _mebibytes(attachment.device_bytes), attachment.device
    advice = (
        f"The offloaded model's weights hold {held} of {device}. To leave more for activations, call "
        f'torchferry.offload(model, "{device}", budget=...) again with less than that.'
    )
    error.args = (f"{error}\n{advice}",)
