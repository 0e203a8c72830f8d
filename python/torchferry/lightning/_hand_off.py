"""Gives a Trainer's loaders the worker hand-off. Lightning starts their workers before any hook of a loop runs."""

import weakref
from typing import Any

from torchferry._collate import CollateFn, collate, worker_loader


class Lender:
    """Stands in for a strategy's `process_dataloader`, and has each loader collate through torchferry."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        # Each loader's own `collate_fn`, and the one that it was lent.
        self._functions: weakref.WeakKeyDictionary[Any, tuple[CollateFn, CollateFn]] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets the whole trainer if its dataset or `collate_fn` leads there."""
        return vars(self) | {"_functions": {}}

    def __call__(self, source: Any) -> Any:
        processed = type(self._strategy).process_dataloader(self._strategy, source)
        if (loader := worker_loader(processed)) is not None:
            own, lent = loader.collate_fn, collate(loader.collate_fn)
            if lent is not own:
                self._functions[loader] = own, lent
                vars(loader)["collate_fn"] = lent
        return processed

    def take_back(self) -> None:
        for loader, (own, lent) in self._functions.items():
            if loader.collate_fn is lent:  # otherwise the user has set another meanwhile
                vars(loader)["collate_fn"] = own
