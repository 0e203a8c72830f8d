"""Plans an offloaded model again. It is undone and attached anew, but what a checkpoint holds stays where it is."""

import contextlib
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.cpython import warn_caller
from torchferry._adapters.torch.tensors import set_tensor_data
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.steps import Options, attach
from torchferry._offload.checkpoint import Stored
from torchferry._offload.checkpoint.recipe import in_file
from torchferry._offload.plan.device_map import single_device_map
from torchferry._offload.plan.inventory import Carried, Entry
from torchferry._offload.weights import parts
from torchferry._offload.weights.placeholder import CPU, OffloadedWeight
from torchferry._offload.weights.weight import StreamedWeight
from torchferry._transfer.to import to


@dataclass
class _FromCheckpoint:
    """What the model's tensors have from a checkpoint, by their ids."""

    stored: dict[int, Stored] = field(default_factory=dict)
    values: dict[int, Carried] = field(default_factory=dict)  # of those that are in memory
    dtypes: list[tuple[torch.Tensor, torch.dtype]] = field(default_factory=list)

    def take(self, entry: Entry, stored: Stored) -> None:
        tensor = entry.tensor
        weight = tensor._ferry_value.base if isinstance(tensor, OffloadedWeight) else None
        values: Carried | None = None
        if not isinstance(weight, StreamedWeight):
            values = Carried(to(parts.plain(tensor), CPU), is_unchanged=False)
        elif weight.streamer.kept_in(weight.index) != _C.KeptIn.DISK:
            values = Carried(weight.read(), weight.is_as_in_checkpoint())
        elif (changed := weight.streamer.place_in_scratch(weight.index)) and weight.casts:
            values = Carried(weight.read(), is_unchanged=False)
        elif changed:
            like = torch.empty_like(weight.like, dtype=changed[1])
            stored = Stored(entry.name, in_file(entry.name, like, changed[0]), like.dtype)
        if isinstance(weight, StreamedWeight) and weight.casts:
            stored = stored.after_casts(weight.casts)
        for site in entry.sites:
            self.stored[id(site.tensor)] = stored
            self.dtypes.append((site.tensor, tensor.dtype))
            if values is not None:
                self.values[id(site.tensor)] = values

    def attach(self, model: nn.Module, options: Options) -> Attachment:
        # The host must not hold the weights twice, so it keeps only those that a second attempt could not read again.
        values = self.values
        self.values = {one: carried for one, carried in values.items() if not carried.is_unchanged}
        return attach(model, replace(options, stored=self.stored), values)


def _can_be_read_again(entry: Entry, old: Attachment) -> bool:
    """Not if it has been trained, has been given another shape, or shares its values with another parameter."""
    tensor = entry.tensor
    if isinstance(tensor, OffloadedWeight):
        weight = tensor._ferry_value.base
        if not isinstance(weight, StreamedWeight) or not old.placed.isdisjoint(weight.views):
            return False
        return any(one is tensor for one in weight.placeholders)
    return entry.role != _C.Role.TRAINABLE and tensor.shape == entry.shape


def replan(old: Attachment, model: nn.Module, options: Options) -> None:
    """`model` is the offloaded one, or contains it. After an error it has its earlier plan again."""
    if old.streamer.is_running():
        raise RuntimeError("An offloaded model cannot be planned again while it is running.")
    trains = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    if options.train and not old.options.train and not any(did_train for _, did_train in trains):
        trains = []  # only the earlier plan has frozen them
    kept = _FromCheckpoint()
    with torch.inference_mode(False), torch.no_grad():
        for entry in old.entries:
            if entry.stored is not None and _can_be_read_again(entry, old):
                kept.take(entry, entry.stored)
    thawed: list[nn.Parameter] = []

    def detach() -> None:
        old.to_be_read_again = set(kept.stored)
        old.undo()
        for tensor, dtype in kept.dtypes:
            if tensor.dtype != dtype:
                set_tensor_data(tensor, tensor.detach().to(dtype))
        for parameter, did_train in trains:
            if parameter.requires_grad and not did_train:
                thawed.append(parameter)
            parameter.requires_grad = did_train

    def finish(attachment: Attachment) -> None:
        attachment.after_restore = [*old.after_restore, *(partial(one.requires_grad_, True) for one in thawed)]

    try:
        with torch.inference_mode(False):
            detach()
        new = kept.attach(model, options)
    except BaseException:
        with torch.inference_mode(False):
            detach()
        finish(_attach_as_before(old, kept))
        raise
    finish(new)


def _attach_as_before(old: Attachment, kept: _FromCheckpoint) -> Attachment:
    """The earlier plan may no longer be possible, as after a cast to a wider dtype. No weight is lost even then."""
    with contextlib.suppress(Exception):
        return kept.attach(old.model, old.options)
    warn_caller("The model's earlier plan no longer fits. It runs on the CPU until you offload it again.")
    on_cpu = replace(
        old.options, device_map=single_device_map(CPU, has_host_budget=False), budget=None, host_budget=None
    )
    return kept.attach(old.model, on_cpu)
