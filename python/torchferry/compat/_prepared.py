"""Gives accelerate's prepared loaders the hand-off and early copies. They load each batch when they always did."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torchferry import _C
from torchferry._loading.collate import CollateFn, collate
from torchferry._loading.in_step import TimedSource
from torchferry._loading.workers import HandOff, has_private_batches, worker_loader
from torchferry._transfer.exit import register_exit_handler
from torchferry.compat._accelerate import Uploads
from torchferry.compat._engine import engine_device


@dataclass(frozen=True)
class Feed:
    """The adapter's `LoaderFeed`."""

    depth: int
    totals: _C.PrefetchTotals

    def iterate(self, loader: Iterable[Any], device: Any, non_blocking: bool) -> Iterator[Any]:
        if (uploads := self._uploads(device, non_blocking, exposed=not has_private_batches(loader))) is None:
            return HandOff(self.totals).iterate(loader)
        if has_workers := worker_loader(loader) is not None:
            _C.listen_for_announcements()
        batches = TimedSource(HandOff(self.totals).iterate(loader), self.totals)
        return map(functools.partial(uploads.hold, offer=not has_workers), batches)

    def hold(self, batch: Any, device: Any, non_blocking: bool) -> Any:
        uploads = self._uploads(device, non_blocking, exposed=True)
        return batch if uploads is None else uploads.hold(batch, offer=True)

    def collate(self, collate_fn: CollateFn) -> CollateFn:
        return collate(collate_fn)

    def _uploads(self, device: Any, non_blocking: bool, exposed: bool) -> Uploads | None:
        if (target := engine_device(device)) is None:
            return None
        register_exit_handler("prefetch")
        return Uploads(target, self.depth, non_blocking, exposed, self.totals)
