"""The Python side of the scheduler: lends its tensors to the calling thread, and carries writes back to the host."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from torchferry import _C
from torchferry import _private_torch as private
from torchferry._exit import register_exit_handler
from torchferry._move import to
from torchferry._offload.checkpoint import Tensors, read_tensor
from torchferry._offload.exchange import Exchange
from torchferry._offload.gradients import refuse_gradient
from torchferry._offload.inventory import Entry, Inventory
from torchferry._offload.layout import Tier
from torchferry._offload.placeholder import LentWeight, OffloadedWeight, Source
from torchferry._offload.resident import parameters_of
from torchferry._offload.weight import Lent, Weight


class _Lent(threading.local):
    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}  # by the id of the parameter that each stands for


lent = _Lent()


class StreamedWeight:
    def __init__(self, streamer: "Streamer", unit: int, index: int, entry: Entry) -> None:
        self.streamer = streamer
        self.unit = unit
        self.index = index
        self.entry = entry
        self.name = entry.name
        self.like = torch.empty_like(entry.tensor, device="meta", requires_grad=False)
        self.parameters = parameters_of(entry)
        self.exchanges: list[Exchange] = []
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def on_disk(self) -> bool:
        return self.entry.tier is Tier.DISK

    def read(self) -> torch.Tensor:
        if (tensor := lent.tensors.get(id(self.parameters[0]))) is not None and private.version_of(tensor):
            return to(tensor.detach(), "cpu")
        self.streamer.collect_writes()
        return self.streamer.scheduler.read(self.unit, self.index)

    def require_writable(self) -> None:
        if self.on_disk:
            raise RuntimeError(f"{self.name!r} streams from a checkpoint and cannot be changed.")

    def write(self, values: torch.Tensor) -> None:
        self.require_writable()
        if (tensor := lent.tensors.get(id(self.parameters[0]))) is not None:
            torch.autograd.graph.increment_version(tensor.detach().copy_(values))  # its loan writes it back
            return
        values = to(values.detach(), "cpu")
        self.streamer.exports.pop(self, None)
        self.streamer.scheduler.write(self.unit, self.index, values)

    def replace(self, values: torch.Tensor) -> None:
        if self in self.streamer.exports and (exported := self.streamer.exports[self][0]()) is not None:
            with torch.inference_mode(False):
                exported.data = exported.clone()
        self.write(values)

    @contextlib.contextmanager
    def on_device(self, others: Sequence[Weight]) -> Iterator[Lent]:
        key = id(self.parameters[0])
        with contextlib.nullcontext() if key in lent.tensors else self._lend_with(others):
            yield lambda: lent.tensors[key]

    def _lend_with(self, others: Sequence[Weight]) -> contextlib.AbstractContextManager[object]:
        streamer = self.streamer
        units = {other.unit for other in others if isinstance(other, StreamedWeight) and other.streamer is streamer}
        if not streamer.running.active:
            streamer.collect_writes()
        return streamer.lend(sorted(units | {self.unit}))


class Running(threading.local):
    active = False  # whether this thread is inside a call of the model


def _read_from(checkpoint: Tensors | None, keys: list[list[tuple[Any, torch.Tensor]]], unit: int, index: int) -> Any:
    assert checkpoint is not None
    return read_tensor(checkpoint, *keys[unit][index])


class Streamer:
    def __init__(self, device: torch.device, inventory: Inventory, units: list[list[Entry]], running: Running) -> None:
        register_exit_handler("offload")
        self.running = running
        # For each weight in a state dict: the tensor given out, an alias that sees writes to it, and its version.
        self.exports: dict[StreamedWeight, tuple[weakref.ref[torch.Tensor], torch.Tensor | None, int]] = {}
        self._device = device
        self._inventory = inventory
        self._units = [
            [StreamedWeight(self, unit, index, entry) for index, entry in enumerate(entries)]
            for unit, entries in enumerate(units)
        ]
        # The reader holds nothing that leads back here, because the garbage collector cannot see into the scheduler.
        keys = [[(weight.entry.key, weight.like) for weight in unit] for unit in self._units]
        specs = [([weight.like for weight in unit], unit[0].on_disk) for unit in self._units]
        reader = partial(_read_from, inventory.checkpoint, keys)
        self._scheduler: _C.WeightScheduler | None = _C.WeightScheduler(device, specs, reader, _C.LARGEST_SLAB)

    @property
    def scheduler(self) -> _C.WeightScheduler:
        if self._scheduler is None:
            raise RuntimeError("This views a weight whose model has been restored. Take it from the model again.")
        return self._scheduler

    def take_weights(self) -> None:
        """Moves each weight to the store, and leaves a placeholder. `return_weights` undoes it, even halfway."""
        for unit in self._units:
            for weight in unit:
                if not weight.on_disk:
                    self.scheduler.write(weight.unit, weight.index, to(self._inventory.values_of(weight.entry), "cpu"))
                for parameter in weight.parameters:
                    weight.exchanges.append(Exchange(parameter, OffloadedWeight.like(weight.like, self._device)))
                    vars(parameter)["_ferry_source"] = Source(weight)
                    if weight.entry.key is None:
                        weight.exchanges[-1].free_original()

    def return_weights(self) -> None:
        self.collect_writes()
        self.scheduler.close()
        self.exports.clear()
        for index, unit in enumerate(self._units):
            for weight in unit:
                values = None
                if weight.exchanges and weight.entry.key is None:
                    values = self.scheduler.read(index, weight.index).to(weight.exchanges[0].device, copy=True)
                while weight.exchanges:
                    weight.exchanges.pop().undo(values)
                for parameter in weight.parameters:
                    vars(parameter).pop("_ferry_source", None)
            self.scheduler.discard_before(index + 1)
        self._scheduler = None

    @contextlib.contextmanager
    def lend(self, units: Iterable[int]) -> Iterator[_C.WeightLoan]:
        """Inside the `with`, the calling thread finds the weights of `units` in `lent`."""
        tensors = lent.tensors
        missing = [unit for unit in units if id(self._units[unit][0].parameters[0]) not in tensors]
        weights = [weight for unit in missing for weight in self._units[unit]]
        loan = _C.WeightLoan(self.scheduler)
        succeeded = False
        try:
            if missing:
                self._bind(weights, loan.borrow(missing, self.running.active, LentWeight))
            yield loan
            succeeded = True
        finally:
            try:
                self._unbind(weights)
            finally:
                loan.give_back(succeeded and self.running.active)

    @staticmethod
    def _bind(weights: list[StreamedWeight], tensors: list[torch.Tensor]) -> None:
        for weight, tensor in zip(weights, tensors, strict=True):
            for parameter in weight.parameters:
                if len(vars(parameter)) > 1:
                    vars(tensor).update(vars(parameter))
                thawed = parameter.requires_grad and torch.is_grad_enabled()
                lent.tensors[id(parameter)] = refuse_gradient(tensor, parameter) if thawed else tensor

    def _unbind(self, weights: list[StreamedWeight]) -> None:
        changed = []
        for weight in weights:
            for parameter in weight.parameters:
                tensor = lent.tensors.pop(id(parameter), None)
            if tensor is not None and private.version_of(tensor):
                changed.append((weight, tensor))
                self.scheduler.invalidate(weight.unit)
        for weight, tensor in changed:
            weight.write(tensor)

    def export(self, weight: StreamedWeight) -> torch.Tensor:
        """Returns the weight on the host, for a state dict. It is the same tensor for as long as anyone holds it."""
        if weight in self.exports and (tensor := self.exports[weight][0]()) is not None:
            return tensor
        self._collect_write(weight)
        with torch.inference_mode(False):
            if weight.on_disk:
                assert self._inventory.checkpoint is not None and weight.entry.key is not None
                values = read_tensor(self._inventory.checkpoint, weight.entry.key, weight.like, private=True)
                tensor, watched = values.to(weight.like.dtype), None
            else:
                self.scheduler.wait_for_loads()  # the caller may write to the slab
                watched = self.scheduler.read(weight.unit, weight.index)
                tensor = watched.detach()
        self.exports[weight] = (weakref.ref(tensor), watched, private.version_of(tensor))
        return tensor

    def collect_writes(self) -> None:
        """Copies into the store whatever has been written to the tensors of a state dict."""
        for weight in list(self.exports):
            self._collect_write(weight)

    def _collect_write(self, weight: StreamedWeight) -> None:
        export = self.exports.pop(weight, None)
        if export is None:
            return
        given, watched, version = export
        if watched is not None and private.version_of(watched) != version:
            version = private.version_of(watched)
            self.scheduler.write(weight.unit, weight.index, watched)
        if given() is not None:
            self.exports[weight] = (given, watched, version)
