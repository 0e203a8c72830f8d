"""Runs models that are larger than the device. The scheduler is C++; this package attaches it to a module."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from torchferry._arguments import Device
from torchferry._offload.attach import attach, attachment_of, require_detached
from torchferry._offload.blocks import BlockClasses, block_matcher
from torchferry._offload.budget import Budget, parse_budget
from torchferry._offload.checkpoint import Checkpoint, open_checkpoint
from torchferry._offload.layout import MappedLayout, OffloadLayout

M = TypeVar("M", bound=nn.Module)


def offload(
    model: M,
    device: Device,
    *,
    budget: Budget = None,
    checkpoint: Checkpoint = None,
    blocks: BlockClasses = None,
) -> M:
    """Have `model` run inference on `device`, with its weights streamed there block by block, and return it.

    Inputs are moved to the device, and outputs stay there. Parameters are frozen until `restore`. After an error the
    model is as it was.

    Args:
        model: Any module. It is changed in place.
        device: Whatever `torch.device` takes. Without an index it is the calling thread's current device.
        budget: The most that weights may take on the device, in bytes or as text such as "6GiB". By default it is
            half of the free memory. What fits beside the slots stays resident.
        checkpoint: A `.safetensors` file, a folder as Hugging Face saves it, or a mapping from name to tensor, from
            which parameters on `meta` are streamed. A background thread reads it.
        blocks: The classes, or class names, of the modules whose weights travel together. By default they are found.
    """
    require_detached(model)
    layout = OffloadLayout(device, from_disk=checkpoint is not None)
    attach(model, layout, parse_budget(budget), open_checkpoint(checkpoint), block_matcher(model, blocks))
    return model


def dispatch(model: M, device_map: Mapping[str, Any], *, budget: Budget = None, checkpoint: Checkpoint = None) -> M:
    """Spread `model` over devices for inference, and return it.

    Activations follow the weights without a host wait, and outputs return to the device of the first input tensor.
    Parameters are frozen until `restore`. After an error the model is as it was.

    Args:
        model: Any module. It is changed in place.
        device_map: From the names of modules or tensors to a device, "cpu" or "disk", as accelerate makes it. The
            longest name that matches counts. Weights on "cpu" and "disk" are streamed to the map's first accelerator.
        budget: The most that streamed weights may take on that accelerator. By default it is two blocks.
        checkpoint: As for `offload`. "disk" needs one.
    """
    require_detached(model)
    layout = MappedLayout(model, device_map, has_checkpoint=checkpoint is not None)
    attach(model, layout, parse_budget(budget), open_checkpoint(checkpoint), block_matcher(model, None))
    return model


def restore(model: M) -> M:
    """Undo `offload` or `dispatch` on `model` or its submodules, and return it. If there is none, nothing happens.

    Each parameter is the object that it was, where it was. One that came from a checkpoint has its earlier values.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")
    attachments = {attachment for module in model.modules() if (attachment := attachment_of(module))}
    if any(attachment.model not in model.modules() for attachment in attachments):
        raise ValueError(f"This {type(model).__name__} is only a part of an offloaded model. Restore the whole of it.")
    for attachment in attachments:
        attachment.undo()
    return model
