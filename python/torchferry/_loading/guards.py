"""Keeps a prefetcher from where it would make a trainer learn wrongly."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from torchferry._adapters import accelerate, lightning
from torchferry._loading.workers import unwrapped

_FOR_ACCELERATE = "Call torchferry.compat.install(prefetch=2), and iterate over accelerator.prepare(loader) itself."


class Guarded:
    """The base of a prefetcher. A trainer shards only a bare DataLoader, so this has the trainers refuse it."""

    def __init__(self, source: Any) -> None:
        self._source = source
        accelerate.check_before_preparing(_refuse_preparing)
        lightning.check_before_sharding(_refuse_unsharded)


def _refuse_unsharded(obj: object, would_shard: Callable[[object], bool]) -> None:
    source = obj._source if isinstance(obj, Guarded) else None  # noqa: SLF001
    if not isinstance(source, DataLoader) or not would_shard(source):
        return
    if not isinstance(getattr(source.batch_sampler, "sampler", None), DistributedSampler):
        raise RuntimeError(
            "Lightning cannot put a DistributedSampler into a DataLoader that torchferry.prefetch has wrapped, so "
            "every rank would see the same batches. Pass the DataLoader itself, and add "
            "torchferry.lightning.Prefetch() to the Trainer's callbacks. If the loader is sharded already, pass "
            "use_distributed_sampler=False."
        )


def _refuse_preparing(obj: object) -> None:
    if isinstance(obj, Guarded):
        raise TypeError(
            "accelerate cannot prepare a loader that torchferry.prefetch has wrapped: every rank would get all the "
            f"data, and gradient accumulation would miss the end of the epoch. {_FOR_ACCELERATE}"
        )


def refuse_running_ahead(source: object) -> None:
    if accelerate.is_prepared(unwrapped(source)):
        raise TypeError(
            "prefetch cannot run a loader that accelerate has prepared ahead of the loop: that would set its "
            f"end-of-epoch flag early, which breaks gradient accumulation and gather_for_metrics. {_FOR_ACCELERATE}"
        )
