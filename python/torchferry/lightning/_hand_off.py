"""Gives a Trainer's loaders the worker hand-off. Lightning starts their workers before any hook of a loop runs."""

import functools
import weakref
from typing import Any

from torchferry._collate import CollateFn, collate, worker_loader

_own_functions: weakref.WeakKeyDictionary[Any, CollateFn] = weakref.WeakKeyDictionary()


def _lend_to(source: Any) -> None:
    if (loader := worker_loader(source)) is not None:
        _own_functions.setdefault(loader, loader.collate_fn)
        vars(loader)["collate_fn"] = collate(loader.collate_fn)


def _process_dataloader(strategy: Any, loader: Any) -> Any:
    processed = type(strategy).process_dataloader(strategy, loader)
    _lend_to(processed)
    return processed


def lend(trainer: Any) -> None:
    """Has every loader of this run collate through torchferry, until `take_back`."""
    trainer.strategy.process_dataloader = functools.partial(_process_dataloader, trainer.strategy)
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop):  # these keep the loaders of an earlier fit
        for source in getattr(loop._combined_loader, "flattened", ()):
            _lend_to(source)


def take_back(trainer: Any) -> None:
    vars(trainer.strategy).pop("process_dataloader", None)
    while _own_functions:
        loader, own = _own_functions.popitem()
        vars(loader)["collate_fn"] = own
