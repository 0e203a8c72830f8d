"""Lightning shards only a bare DataLoader. Behind a prefetcher, every rank would see all the data."""

import inspect
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def _is_lightnings(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("lightning.pytorch.", "pytorch_lightning."))


def _calling_trainer() -> Any:
    """The Trainer, if it is Lightning's own code that has called into torchferry."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("torchferry."):
        frame = frame.f_back
    while frame is not None and _is_lightnings(frame):
        if "trainer" in frame.f_locals:
            return frame.f_locals["trainer"]
        frame = frame.f_back
    return None


def refuse_unsharded(source: object) -> None:
    """Raises if a Trainer is starting to iterate a prefetcher over a loader that it would have sharded."""
    if not (isinstance(source, DataLoader) and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    samplers = (source.sampler, getattr(source.batch_sampler, "sampler", None))
    if isinstance(source.dataset, IterableDataset) or any(isinstance(one, DistributedSampler) for one in samplers):
        return
    trainer = _calling_trainer()
    if trainer is None or trainer.world_size == 1 or not trainer._data_connector._requires_distributed_sampler(source):
        return
    raise RuntimeError(
        "Lightning cannot put a DistributedSampler into a DataLoader that torchferry.prefetch has wrapped, so every "
        "rank would see the same batches. Pass the DataLoader itself, and add torchferry.lightning.Prefetch() to the "
        "Trainer's callbacks. If the loader is sharded already, pass use_distributed_sampler=False."
    )
