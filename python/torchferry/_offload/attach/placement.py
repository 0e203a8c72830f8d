"""Puts each tensor of a model where the plan wants it, and brings it back.

Ctrl-C can stop any of this between two lines. So each step is registered before it is taken, and its undoing does no
harm if the step was not taken, or has been undone in part.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.modules import buffer_table, parameter_table
from torchferry._adapters.torch.tensors import (
    DisableTorchFunctionSubclass,
    contents_id,
    make_subclass,
    set_tensor_data,
    swap_tensor_impl,
)
from torchferry._offload.attach.attachment import Attachment, TiedValues
from torchferry._offload.plan.inventory import Entry, Site, sites_in
from torchferry._offload.weights import parts
from torchferry._offload.weights.classes import forget_value, placeholder_for
from torchferry._offload.weights.placeholder import CPU, OffloadedWeight, real_form
from torchferry._offload.weights.weight import StreamedWeight
from torchferry._transfer.to import to

OnUndo = Callable[[Callable[[], object]], None]


class _Exchange:
    """Swaps a tensor's contents and class with a replacement's, so that ties, lists and the user's references see the
    change. Each keeps its attributes. The original, with its gradient and hooks, is put aside."""

    def __init__(self, tensor: torch.Tensor, replacement: torch.Tensor) -> None:
        self.tensor = tensor
        self._aside = replacement, contents_id(tensor)

    @property
    def is_made(self) -> bool:
        return contents_id(self._aside[0]) == self._aside[1]

    def swap(self) -> None:
        torch.clear_autocast_cache()  # its references to the tensor would prevent the swap
        _C.swap_tensors(swap_tensor_impl, self.tensor, self._aside[0])

    def fill_original(self, values: torch.Tensor) -> None:
        original = self._aside[0]
        with DisableTorchFunctionSubclass(), torch.inference_mode(original.is_inference()):
            if original.is_meta:
                real = make_subclass(type(original), values, original.requires_grad)
                self._aside = real, contents_id(real)
            else:
                set_tensor_data(original, values.clone() if original.is_inference() else values)
                if original.is_leaf and original.grad is not None and original.grad.dtype != values.dtype:
                    original.grad.data = original.grad.to(values.dtype)


class Placement:
    """One entry, from `offload` until `restore`."""

    def __init__(self, entry: Entry, attachment: Attachment, keeps_stored_values: bool, train: bool) -> None:
        self.entry = entry
        self._attachment = attachment
        self._exchanges: list[_Exchange] = []
        self._origin = CPU if entry.tensor.is_meta else entry.tensor.device  # where the values return to
        self._are_originals_empty = False
        # What a model has learned is of use only with its other values. Those on meta may not fit in memory, though.
        is_frozen = isinstance(entry.tensor, nn.Parameter) and entry.role != _C.Role.TRAINABLE
        is_kept = keeps_stored_values or (train and not (is_frozen and entry.tensor.is_meta))
        self._replaces_originals = entry.stored is not None and is_kept

    def make_resident(self) -> None:
        entry = self.entry
        if parts.is_wrapper(entry.tensor):
            return self._exchange(lambda tensor: parts.empty_wrapper(tensor, type(tensor), entry.device))
        # A batched upload would need a device buffer beyond the budget, and the first forward may run on any stream.
        values = to(entry.values(), entry.device, non_blocking=False)
        self._exchange(lambda tensor: make_subclass(type(tensor), values, entry.role == _C.Role.TRAINABLE))

    def make_streamed(self, weight: StreamedWeight, on_disk: bool) -> None:
        if on_disk and self.entry.carried is not None and self.entry.carried.is_unchanged:
            self.entry.carried = None
        stored, like = self.entry.stored, self.entry.like
        is_in_files = (
            stored is not None and stored.ranges and stored.dtype_in_file == like.dtype and like.is_contiguous()
        )
        if stored is not None and is_in_files and not on_disk and self.entry.carried is None:
            with stored.reading():
                weight.streamer.load(weight.index)
        elif not on_disk or self.entry.carried is not None:
            weight.streamer.write(weight.index, to(self.entry.values(), CPU))
        self._exchange(lambda tensor: placeholder_for(weight, tensor, self.entry.device))

    def _exchange(self, replacement_for: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for tensor in {id(site.tensor): site.tensor for site in self.entry.sites}.values():
            self._exchanges.append(_Exchange(tensor, replacement_for(tensor)))
            self._exchanges[-1].swap()
        if self.entry.stored is None and not parts.is_wrapper(self.entry.tensor):
            self._are_originals_empty = True
            for exchange in self._exchanges:
                exchange.fill_original(torch.empty(0, dtype=self.entry.tensor.dtype, device=self._origin))

    def undo(self) -> None:
        made = [exchange for exchange in self._exchanges if exchange.is_made]
        attachment = self._attachment
        if attachment.to_be_read_again is not None and self.entry.stored is not None and made:
            self._replaces_originals = id(self.entry.tensor) not in attachment.to_be_read_again
        if self._are_originals_empty or (self._replaces_originals and attachment.is_complete):
            current = made[0].tensor
            if isinstance(current, OffloadedWeight):
                values = _values_to_restore(current, self._origin, self._attachment.tied_values)
            else:
                values = to(parts.plain(current), self._origin)
            for exchange in made:
                exchange.fill_original(values)
            self._are_originals_empty = self._replaces_originals = False
        for exchange in made:
            exchange.swap()
        for site in self.entry.sites:
            forget_value(site.tensor)


def _values_to_restore(placeholder: OffloadedWeight, origin: torch.device, tied: TiedValues) -> torch.Tensor:
    value = placeholder._ferry_value
    if value.base not in tied:
        return placeholder.on_host().to(origin, copy=True)
    return value.select(tied[value.base]).to(origin)


def keep_ties(attachment: Attachment) -> None:
    """Reads the weights that another parameter has got through `data` or a swap, since their units may return first."""
    for weight in attachment.weights:
        is_tied = any(id(view) in attachment.placed for view in weight.views.values())
        is_swapped = any(vars(one).get(parts.VALUE) != (weight, ()) for one in weight.placeholders)
        if weight not in attachment.tied_values and (is_tied or is_swapped):
            attachment.tied_values[weight] = weight.read().clone()


def let_subclasses_prepare(model: nn.Module, device: torch.device) -> None:
    """Sends each parameter that has its own `to` to the device and back. Some are quantized by their first move."""
    for site in sites_in(model, parameter_table):
        origin = site.tensor.device
        if parts.has_own_to(site.tensor) and not parts.is_wrapper(site.tensor) and origin == CPU:
            try:
                _move_whole([site], device)
            finally:
                _move_whole([site], origin)


def give_own_objects(attachment: Attachment) -> None:
    """Replaces the tensors that must not change in place: those that are used on several devices, and those that are no
    parameters, which others may hold too."""

    def put_back_after_error(site: Site, tensor: torch.Tensor) -> None:
        if not attachment.is_complete:
            site.put(tensor)

    owners: dict[int, Entry] = {}
    for entry in attachment.entries:
        twins: dict[int, torch.Tensor] = {}
        for site in entry.sites:
            tensor = site.tensor
            if type(tensor) is torch.Tensor and not isinstance(tensor, nn.Parameter):
                attachment.on_undo(partial(put_back_after_error, site, tensor))
                site.put(twins.setdefault(id(tensor), tensor.detach()))
                vars(site.tensor).update(vars(tensor))
            elif owners.setdefault(id(tensor), entry) is not entry:
                attachment.on_undo(partial(site.put, tensor))
                twin = tensor.detach()
                site.put(
                    twins.setdefault(
                        id(tensor), nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
                    )
                )


def _move_whole(sites: list[Site], device: torch.device) -> None:
    places = [(table, name) for table, name in (site.place for site in sites) if dict.get(table, name) is not None]
    parts.convert_in_tables(places, lambda tensor: tensor.to(device))


def place_whole(entry: Entry, on_undo: OnUndo) -> None:
    def move(device: torch.device, requires_grad: bool) -> None:
        sites = [site for site in entry.sites if dict.get(*site.place) is site.tensor]
        _move_whole(sites, device)
        for site in sites:
            site.tensor = dict.__getitem__(*site.place)
            if entry.role != _C.Role.TRAINABLE and isinstance(site.tensor, nn.Parameter):
                site.tensor.requires_grad = requires_grad

    on_undo(partial(move, entry.tensor.device, entry.tensor.requires_grad))
    move(entry.device, requires_grad=False)


def _later_sites(model: nn.Module, entries: list[Entry]) -> list[Site]:
    """The parameters and buffers that the model has gained since it was offloaded, such as adapters."""
    known = {id(site.tensor) for entry in entries for site in entry.sites}
    sites = sites_in(model, parameter_table) + sites_in(model, buffer_table)
    return [site for site in sites if id(site.tensor) not in known]


def return_later_tensors(attachment: Attachment, entries: list[Entry], origin: torch.device) -> None:
    """Some may be views of streamed weights, as `weight_norm` makes them. So this needs the store."""
    sites = [site for site in _later_sites(attachment.model, entries) if site.tensor.device in attachment.devices]
    for site in sites:
        tensor = site.tensor
        if id(tensor) in attachment.with_parts:
            site.put(real_form(tensor, lambda part: part.on_host().clone(), CPU))
        elif isinstance(tensor, OffloadedWeight):
            _Exchange(tensor, tensor.with_own_class(tensor.on_host().clone())).swap()
            forget_value(tensor)
    with_parts = [site for site in sites if parts.splits(site.tensor, site.tensor.device)]
    _move_whole(sites, origin)
    for site in with_parts:  # `Module.to` sets a parameter's data, and may leave its scales behind
        for owner, attribute in list(parts.inner_parts(dict.get(*site.place))):
            vars(owner)[attribute] = vars(owner)[attribute].to(origin)
