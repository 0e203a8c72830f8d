"""Runs models that are larger than the device. The scheduler is C++; this package attaches it to a module."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from torchferry._arguments import Device
from torchferry._offload.attach import attach, attachment_of, require_detached, require_module
from torchferry._offload.blocks import BlockClasses, block_matcher
from torchferry._offload.budget import Budget, parse_budget
from torchferry._offload.checkpoint import Checkpoint, open_checkpoint
from torchferry._offload.layout import mapped_layout, offload_layout

M = TypeVar("M", bound=nn.Module)


def offload(
    model: M,
    device: Device,
    *,
    budget: Budget = None,
    checkpoint: Checkpoint = None,
    blocks: BlockClasses = None,
) -> M:
    """Make `model` run inference on `device`, copying its weights there block by block, and return `model`.

    Inputs are moved to the device, and outputs stay there. Parameters are frozen until `restore`. After an error the
    model is as it was.

    Args:
        model: Any module. It is changed in place.
        device: Whatever `torch.device` takes. Without an index it is the calling thread's current device.
        budget: The most that weights may take on the device, in bytes or as text such as "6GiB". By default it is
            half of the free memory. Two blocks' worth is used for streaming, and the rest keeps blocks on the device.
        checkpoint: A `.safetensors` file, a folder as Hugging Face saves it, or a mapping from name to tensor, from
            which parameters on `meta` are streamed. A background thread reads it.
        blocks: The classes, or class names, of the modules whose weights are copied together. By default these are
            the elements of the model's lists of layers.

    Raises:
        ValueError: The budget is below the largest block, the checkpoint does not match, or the model is offloaded.
        TypeError: An argument has the wrong type, or the model contains TorchScript.

    >>> import torch, torchferry as ferry
    >>> model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
    >>> ferry.offload(model, "sim:0", budget="40KiB")(torch.ones(64)).device
    device(type='sim', index=0)
    """
    require_detached(model)
    layout = offload_layout(device, from_disk=checkpoint is not None)
    attach(model, layout, parse_budget(budget), open_checkpoint(checkpoint), block_matcher(model, blocks))
    return model


def dispatch(model: M, device_map: Mapping[str, Any], *, budget: Budget = None, checkpoint: Checkpoint = None) -> M:
    """Spread `model` over devices for inference, and return `model`.

    Activations follow the weights without a host wait, and outputs return to the device of the first input tensor.
    Parameters are frozen until `restore`. After an error the model is as it was.

    Args:
        model: Any module. It is changed in place.
        device_map: From the names of modules or tensors to a device, "cpu" or "disk", as accelerate makes it. The
            longest name that matches counts. Weights on "cpu" and "disk" are streamed to the map's first accelerator.
        budget: The most that streamed weights may take on that accelerator. By default it is two blocks.
        checkpoint: As for `offload`. "disk" needs one.

    Raises:
        ValueError: The map leaves out a parameter, or names an unknown module or device. `offload`'s errors apply too.

    >>> import torch, torchferry as ferry
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    >>> ferry.dispatch(model, {"0": "sim:0", "1": "cpu"})(torch.ones(4)).device
    device(type='cpu')
    """
    require_detached(model)
    layout = mapped_layout(model, device_map, has_checkpoint=checkpoint is not None)
    attach(model, layout, parse_budget(budget), open_checkpoint(checkpoint), block_matcher(model, None))
    return model


def restore(model: M) -> M:
    """Undo any `offload` or `dispatch` on `model` or its submodules, and return `model`.

    Each parameter is the same object as before, on its earlier device. One that a checkpoint replaced has its earlier
    values. Raises ValueError for a part of an offloaded model, and RuntimeError from inside the model's forward.

    >>> import torch, torchferry as ferry
    >>> ferry.restore(ferry.offload(torch.nn.Linear(4, 4), "sim:0")).weight.device
    device(type='cpu')
    """
    require_module(model)
    attachments = {attachment for module in model.modules() if (attachment := attachment_of(module))}
    if any(attachment.model not in model.modules() for attachment in attachments):
        raise ValueError(f"This {type(model).__name__} is only a part of an offloaded model. Restore the whole of it.")
    for attachment in attachments:
        attachment.undo()
    return model
