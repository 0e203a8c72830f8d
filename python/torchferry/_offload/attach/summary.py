"""What printing an offloaded model says."""

from collections import Counter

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
    summary = ", ".join(f"{size / (1 << 20):,.2f} MiB {where}" for where, size in sizes.items())
    devices = " and ".join(sorted(map(str, attachment.devices)))
    return "\n".join(filter(None, [type(module).extra_repr(module), f"offloaded to {devices}: {summary}"]))
