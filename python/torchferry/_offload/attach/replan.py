"""Plans an offloaded model again. It is undone and attached anew, but what a checkpoint holds stays where it is."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.tensors import set_tensor_data
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.steps import Options, attach
from torchferry._offload.checkpoint import Stored
from torchferry._offload.checkpoint.recipe import in_file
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
        elif changed := weight.streamer.place_in_scratch(weight.index):
            like = torch.empty_like(weight.like, dtype=changed[1])
            stored = Stored(entry.name, in_file(entry.name, like, changed[0]), like.dtype)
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


def _can_be_read_again(entry: Entry) -> bool:
    """Not if it has been trained, or has been given another shape or another weight's values."""
    tensor = entry.tensor
    if isinstance(tensor, OffloadedWeight):
        weight = tensor._ferry_value.base
        return isinstance(weight, StreamedWeight) and any(one is tensor for one in weight.placeholders)
    return entry.role != _C.Role.TRAINABLE and tensor.shape == entry.shape


def replan(old: Attachment, model: nn.Module, options: Options) -> None:
    """`model` is the offloaded one, or contains it. After an error it has its earlier plan again."""
    if old.streamer.is_running():
        raise RuntimeError("An offloaded model cannot be planned again while it is running.")
    trains = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    kept = _FromCheckpoint()
    with torch.inference_mode(False), torch.no_grad():
        for entry in old.entries:
            if entry.stored is not None and _can_be_read_again(entry):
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
        finish(kept.attach(old.model, old.options))
        raise
    finish(new)
