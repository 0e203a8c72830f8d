"""Reads ahead underneath a prepared loader, so that accelerate's own bookkeeping stays in step with the loop."""

import math
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torchferry import _C
from torchferry._collate import HandOff
from torchferry._exit import register_exit_handler
from torchferry._prefetch import PATIENCE_SECONDS
from torchferry._source import Cursor, is_stateful
from torchferry.compat._accelerate import Upload, read_ahead_request


def _random_states(device: torch.device) -> list[Any]:
    """The states of the global generators: torch's for the CPU and for `device`, Python's and NumPy's."""
    states = [torch.get_rng_state().tolist(), random.getstate()]
    if get_rng_state := getattr(getattr(torch, device.type, None), "get_rng_state", None):
        states.append(get_rng_state(device).tolist())
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        states.append(pickle.dumps(numpy_random.get_state(legacy=False)))
    return states


class Feed:
    """Stands in, for one epoch, for the DataLoader inside a prepared loader.

    Without a `device`, batches stay on the host and only the workers' hand-off changes. With `deferred`, it yields
    objects whose `to` gives the batch.

    The results must be those of the plain loader. So a dataset and a `collate_fn` without workers run on the loop's
    thread, as they would have. And if loading draws global random numbers, no batch is loaded before accelerate asks
    for it. The second batch shows whether it does: the first includes the sampler's own seed. Nor is a batch loaded
    early on that thread if it holds an object with a `to` of its own, which may yet have to read a reused buffer.
    """

    def __init__(self, loader: Any, device: torch.device | None, depth: int, deferred: bool) -> None:
        self._loader = loader
        self._device = device
        self._depth = depth - 1 if deferred else depth  # the upload that accelerate holds is ahead of the loop too
        self._deferred = deferred
        self._cursor: Cursor | None = None
        self._epoch: _C.Epoch | None = None
        self._is_paused = False
        self._is_ahead = False
        self._taken = 0
        self._classes_with_own_to: set[type] = set()
        self._totals = _C.PrefetchTotals()

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._loader, name)
        state = self._epoch.source_state if name == "state_dict" and self._epoch is not None else None
        return attribute if state is None else state.get

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches = HandOff().iterate(self._loader)
        if self._device is None:
            return batches
        state_dict = self._loader.state_dict if is_stateful(self._loader) else None
        self._cursor = Cursor(batches, state_dict, outlives_epoch=True)
        return self

    def __next__(self) -> Any:
        assert self._device is not None
        epoch = self._start() if self._epoch is None or self._is_paused else self._epoch
        before = _random_states(self._device) if self._taken == 1 else None
        if (batch := epoch.take()) is None:
            raise StopIteration
        self._taken += 1
        moves_late = self._classes_with_own_to and self._loader.num_workers == 0
        if before is not None and not moves_late and before == _random_states(self._device):
            self._is_ahead = True
            self.pause()
            self._start()
        return Upload(epoch, batch) if self._deferred else epoch.finish(batch)

    def _start(self) -> _C.Epoch:
        assert self._cursor is not None and self._device is not None
        register_exit_handler("prefetch")
        depth = self._depth if self._is_ahead else 0
        threaded = depth > 0 and self._loader.num_workers > 0
        request = read_ahead_request(self._device, threaded, self._classes_with_own_to)
        self._epoch = _C.Epoch(request, *self._cursor.lend(), depth, threaded, self._totals, self._epoch)
        self._is_paused = False
        return self._epoch

    def pause(self) -> None:
        """Waits until the loader is no longer in use. The next batch that accelerate takes starts it again."""
        if self._epoch is not None:
            self._is_paused = True
            self._epoch.halt(keep_batches=True)
            self._epoch.join(math.inf)

    def close(self) -> _C.Epoch | None:
        """Returns the epoch, whose thread may still be waiting for the loader."""
        self._cursor = None
        if self._epoch is not None:
            self._epoch.halt(keep_batches=False)
            self._epoch.join(PATIENCE_SECONDS)
        return self._epoch
