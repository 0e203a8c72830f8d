"""Puts on their devices the weights and buffers that stay there."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from torchferry._move import to
from torchferry._offload.exchange import Exchange
from torchferry._offload.inventory import Entry, Inventory, Site, is_plain

OnUndo = Callable[[Callable[[], object]], None]

_BATCH_BYTES = 16 << 20


def parameters_of(entry: Entry) -> list[torch.Tensor]:
    return list({id(site.tensor): site.tensor for site in entry.sites}.values())


def untie_across_devices(weights: list[Entry], on_undo: OnUndo) -> None:
    """Give a parameter that is used on several devices an object for each."""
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
    site.module._parameters[site.attribute] = parameter  # type: ignore[assignment]


def _batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    nbytes = 0
    for entry in entries:
        if batch and (entry.device != batch[0].device or nbytes + entry.nbytes > _BATCH_BYTES):
            yield batch
            batch, nbytes = [], 0
        batch.append(entry)
        nbytes += entry.nbytes
    if batch:
        yield batch


def _upload(inventory: Inventory, entries: list[Entry]) -> Iterator[tuple[Entry, torch.Tensor]]:
    """The copies are complete when they are yielded, since a forward may run on any stream."""
    for batch in _batches(entries):
        values = to([inventory.values_of(entry) for entry in batch], batch[0].device, non_blocking=False)
        yield from zip(batch, values, strict=True)


def place_weights(inventory: Inventory, entries: list[Entry], on_undo: OnUndo) -> None:
    for entry in entries:
        if not is_plain(entry.tensor):
            _place_unusual(entry, on_undo)
    for entry, values in _upload(inventory, [entry for entry in entries if is_plain(entry.tensor)]):
        exchanges: list[Exchange] = []
        on_undo(partial(_bring_back, entry, exchanges))
        for parameter in parameters_of(entry):
            exchanges.append(Exchange(parameter, nn.Parameter(values, requires_grad=False)))
            if entry.key is None:
                exchanges[-1].free_original()


def _bring_back(entry: Entry, exchanges: list[Exchange]) -> None:
    values = to(entry.tensor.detach(), exchanges[0].device) if exchanges and entry.key is None else None
    for exchange in exchanges:
        exchange.undo(values)


def _place_unusual(entry: Entry, on_undo: OnUndo) -> None:
    """A subclass, or a sparse or quantized parameter, moves as `Module.to` would move it."""

    def move(device: torch.device, requires_grad: bool) -> None:
        moved = nn.ParameterList([entry.tensor]).to(device)[0]
        moved.requires_grad = requires_grad
        for site in entry.sites:
            site.tensor = moved
            _put(site, moved)

    on_undo(partial(move, entry.tensor.device, entry.tensor.requires_grad))
    move(entry.device, requires_grad=False)


def place_buffers(inventory: Inventory, on_undo: OnUndo) -> None:
    """Buffers come back with the values that they have by then, unless they were read from the checkpoint."""
    homes: list[tuple[Site, torch.device]] = []
    on_undo(partial(_return_buffers, homes))
    for entry, values in _upload(inventory, inventory.buffers):
        for site in entry.sites:
            if entry.key is None:
                homes.append((site, site.tensor.device))
            else:
                on_undo(partial(site.module._buffers.__setitem__, site.attribute, site.tensor))
            site.module._buffers[site.attribute] = values


def _return_buffers(homes: list[tuple[Site, torch.device]]) -> None:
    returned: dict[int, torch.Tensor | None] = {}  # by the id of the original, so that ties hold again
    for site, device in homes:
        current = site.module._buffers.get(site.attribute)
        if current is None:
            continue
        if id(site.tensor) not in returned:
            returned[id(site.tensor)] = to(current, device)
        site.module._buffers[site.attribute] = returned[id(site.tensor)]
