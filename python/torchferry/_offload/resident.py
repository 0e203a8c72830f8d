"""Moves the buffers and the resident weights, which are those that stay on their device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from torchferry import _private_torch as private
from torchferry._move import to
from torchferry._offload.exchange import Exchange
from torchferry._offload.inventory import Entry, Inventory, Site, is_plain

OnUndo = Callable[[Callable[[], object]], None]


def parameters_of(entry: Entry) -> list[torch.Tensor]:
    return list({id(site.tensor): site.tensor for site in entry.sites}.values())


def untie_across_devices(weights: list[Entry], on_undo: OnUndo) -> None:
    """Splits a parameter that is used on several devices into one object per device."""
    owners: dict[int, Entry] = {}
    for entry in weights:
        twins: dict[int, nn.Parameter] = {}
        for site in entry.sites:
            if owners.setdefault(id(site.tensor), entry) is entry:
                continue
            on_undo(partial(_put, site, site.tensor))
            site.tensor = twins.setdefault(id(site.tensor), nn.Parameter(site.tensor.detach(), requires_grad=False))
            _put(site, site.tensor)


def _put(site: Site, parameter: torch.Tensor) -> None:
    private.parameter_table(site.module)[site.attribute] = parameter


def _upload(inventory: Inventory, entry: Entry) -> torch.Tensor:
    """Uploads one tensor and waits for it. A batched upload would need a device buffer beyond the budget, and the
    first forward may run on any stream."""
    return to(inventory.values_of(entry), entry.device, non_blocking=False)


def _moves_as_data(parameter: torch.Tensor) -> bool:
    cls = type(parameter)
    overrides = cls.to is not torch.Tensor.to or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not overrides and is_plain(parameter.detach())


def place_weights(inventory: Inventory, entries: list[Entry], on_undo: OnUndo) -> None:
    for entry in entries:
        if not _moves_as_data(entry.tensor):
            _place_unusual(entry, on_undo)
            continue
        values = _upload(inventory, entry)
        exchanges: list[Exchange] = []
        on_undo(partial(_bring_back, entry, exchanges))
        for parameter in parameters_of(entry):
            exchanges.append(Exchange(parameter, private.make_subclass(type(parameter), values, False)))
            if entry.key is None:
                exchanges[-1].free_original()


def _bring_back(entry: Entry, exchanges: list[Exchange]) -> None:
    values = to(entry.tensor.detach(), exchanges[0].device) if exchanges and entry.key is None else None
    for exchange in exchanges:
        exchange.undo(values)


def _place_unusual(entry: Entry, on_undo: OnUndo) -> None:
    """A sparse or quantized parameter, or a subclass with its own `to`, moves as `Module.to` would move it."""

    def move(device: torch.device, requires_grad: bool) -> None:
        moved = nn.ParameterList([entry.tensor]).to(device)[0]
        moved.requires_grad = requires_grad
        for site in entry.sites:
            site.tensor = moved
            _put(site, moved)

    on_undo(partial(move, entry.tensor.device, entry.tensor.requires_grad))
    move(entry.device, requires_grad=False)


def place_buffers(model: nn.Module, inventory: Inventory, on_undo: OnUndo) -> None:
    """After `restore` a buffer has its latest values, or its original ones if the checkpoint had replaced them."""
    devices = (entry.tensor.device for entry in inventory.buffers + inventory.weights if not entry.tensor.is_meta)
    homes = {
        (id(site.module), site.attribute): site.tensor.device for entry in inventory.buffers for site in entry.sites
    }
    on_undo(partial(_return_buffers, model, homes, next(devices, torch.device("cpu"))))
    for entry in inventory.buffers:
        values = _upload(inventory, entry)
        for site in entry.sites:
            if entry.key is not None:
                on_undo(partial(private.buffer_table(site.module).__setitem__, site.attribute, site.tensor))
            private.buffer_table(site.module)[site.attribute] = values


def _return_buffers(model: nn.Module, homes: dict[tuple[int, str], torch.device], home_of_new: torch.device) -> None:
    returned: dict[torch.Tensor, torch.Tensor] = {}  # so that ties hold
    for module in model.modules():
        for name, buffer in private.buffer_table(module).items():
            if buffer is None:
                continue
            if buffer not in returned:
                returned[buffer] = to(buffer, homes.get((id(module), name), home_of_new))
            private.buffer_table(module)[name] = returned[buffer]
