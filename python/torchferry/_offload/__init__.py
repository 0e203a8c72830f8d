"""Runs models that are larger than the device. The scheduler is C++; this package attaches it to a module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from torchferry._adapters import accelerate
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.replan import replan
from torchferry._offload.attach.steps import Options, attach, attachment_of, require_detached
from torchferry._offload.checkpoint import Checkpoint, match_checkpoint
from torchferry._offload.plan.blocks import BlockClasses, as_module, block_matcher
from torchferry._offload.plan.device_map import ShownDeviceMap, parse_device_map, single_device_map
from torchferry._support.arguments import Device
from torchferry._support.memory import collecting_paused
from torchferry._support.sizes import Budget

M = TypeVar("M")


def offload(
    model: M,
    device: Device | Sequence[Device],
    *,
    budget: Budget = None,
    host_budget: Budget = None,
    checkpoint: Checkpoint = None,
    blocks: BlockClasses = None,
    train: bool = False,
) -> M:
    """Make `model` run on `device`, copying its weights there block by block, and return `model`.

    Inputs are moved to the device, and outputs stay there. After an error the model is as it was.

    Args:
        model: Any module, or a diffusers pipeline. It is changed in place. One that is offloaded already gets a new
            plan, and keeps its checkpoint and any `host_budget`, `blocks` or `train` that you leave out.
        device: Whatever `torch.device` takes. Without an index it is the calling thread's current device. Of a list,
            the first runs the model and streams, and the others keep its last layers.
        budget: The most that weights may take on each device: bytes, text such as "6GiB", or a share of the free
            memory such as "80%". By default it is half. Two blocks' worth is used for streaming, and the rest keeps
            weights and the most used experts on the device.
        host_budget: The most that streamed weights may take in host memory. The rest of a checkpoint stays on disk.
            By default all of it does.
        checkpoint: A file, a folder as Hugging Face saves it, or a mapping from name to tensor, from which parameters
            on `meta` are streamed. A background thread reads it.
        blocks: The classes, or class names, of the modules whose weights are copied together. By default these are
            the elements of the model's lists of layers.
        train: Parameters that require grad stay on the device and train. Otherwise all are frozen until `restore`.

    Raises:
        ValueError: A budget is too small, or the checkpoint does not match.
        TypeError: An argument has the wrong type, or the model contains TorchScript.

    Examples:
        >>> import torch, torchferry as ferry
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
        >>> ferry.offload(model, "sim:0", budget="40KiB")(torch.ones(64)).device
        device(type='sim', index=0)
    """
    module = as_module(model)
    if len(attachments := _attachments_of(module, model)) == 1 and checkpoint is None:
        earlier = attachments[0].options
        host_budget = earlier.host_budget if host_budget is None else host_budget
        device_map = single_device_map(device, has_host_budget=host_budget is not None)
        blocks, train = earlier.blocks if blocks is None else blocks, train or earlier.train
        block_matcher(module, blocks)
        options = replace(earlier, device_map=device_map, budget=budget, host_budget=host_budget, blocks=blocks)
        replan(attachments[0], module, replace(options, train=train))
        return model
    device_map = single_device_map(device, has_host_budget=host_budget is not None)
    require_detached(module)
    _load_and_attach(module, Options(device_map, budget, host_budget, {}, blocks, train), checkpoint)
    return model


def dispatch(
    model: M,
    device_map: Mapping[str, Any],
    *,
    budget: Budget = None,
    host_budget: Budget = None,
    checkpoint: Checkpoint = None,
    train: bool = False,
) -> M:
    """Spread `model` over devices, and return `model`.

    Activations follow the weights without a host wait, and outputs return to the device of the first input tensor.
    After an error the model is as it was.

    Args:
        model: Any module. It is changed in place.
        device_map: From the names of modules or tensors to a device, "cpu" or "disk", as accelerate makes it. The
            longest name that matches counts. Weights on "cpu" and "disk" are streamed to the map's first accelerator.
        budget: The most that streamed weights may take on that accelerator. By default it is two blocks.
        host_budget: The most that weights on "cpu" may take there. The rest stream from the checkpoint.
        checkpoint: As for `offload`. "disk" needs one.
        train: As for `offload`.

    Raises:
        ValueError: The map leaves out a parameter, or names an unknown module or device. `offload`'s errors apply too.

    Examples:
        >>> import torch, torchferry as ferry
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        >>> ferry.dispatch(model, {"0": "sim:0", "1": "cpu"})(torch.ones(4)).device
        device(type='cpu')
    """
    module = as_module(model)
    parsed = parse_device_map(module, device_map, checkpoint is not None, host_budget is not None)
    require_detached(module)
    attachment = _load_and_attach(module, Options(parsed, budget, host_budget, {}, None, train), checkpoint)
    attachment.patches.set(module, accelerate.DEVICE_MAP, ShownDeviceMap(device_map))
    return model


def restore(model: M) -> M:
    """Undo any `offload` or `dispatch` on `model` or its submodules, and return `model`.

    Each parameter is the same object as before, on its earlier device, and those added since join them. One that a
    `checkpoint` replaced has its earlier values, unless the model trains. Raises ValueError for a part of an offloaded
    model, and RuntimeError from inside the model's forward.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.restore(ferry.offload(torch.nn.Linear(4, 4), "sim:0")).weight.device
        device(type='cpu')
    """
    for attachment in _attachments_of(as_module(model), model):
        attachment.undo()
        while attachment.after_restore:
            attachment.after_restore.pop(0)()
    return model


@collecting_paused()
def _load_and_attach(module: nn.Module, options: Options, checkpoint: Checkpoint) -> Attachment:
    match = match_checkpoint(module, checkpoint)
    try:
        attachment = attach(module, replace(options, stored=match.stored))
    except BaseException:
        for step in match.undo_steps:
            step()
        raise
    attachment.after_restore = [] if options.train else match.undo_steps
    return attachment


def _attachments_of(module: nn.Module, model: object) -> list[Attachment]:
    attachments = list({attachment for inner in module.modules() if (attachment := attachment_of(inner))})
    held = set(map(id, module.parameters()))
    if any(id(parameter) not in held for attachment in attachments for parameter in attachment.model.parameters()):
        raise ValueError(
            f"This {type(model).__name__} is only a part of an offloaded model. Offload or restore the whole."
        )
    return attachments
