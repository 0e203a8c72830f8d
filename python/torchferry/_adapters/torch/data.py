"""The insides of a DataLoader."""

import inspect
from typing import Any, NamedTuple

import torch

from torchferry._adapters.torch import TORCH

TORCH.require("the hand-off")

_UTILS: Any = torch.utils.data._utils
collate_tensor_fn = _UTILS.collate.collate_tensor_fn
default_collate_fn_map = _UTILS.collate.default_collate_fn_map

START_WORKERS = "_get_iterator"  # the method of a DataLoader that makes its iterator


class CollateCall(NamedTuple):
    """Who has called a `collate_fn`."""

    fetcher: Any  # the loader's, or None if other code has called it
    receiver: str | None  # the function that gets the fetcher's result, unless a worker's loop queues that at once


def current_collate_call() -> CollateCall:
    """For the `collate_fn` that calls this.

    It reads the stack. A ticket may take a batch's place only if no code sees it before the worker's queue does, and
    torch gives a `collate_fn` no other way to know that.
    """
    caller: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    fetcher = caller.f_locals.get("self") if caller is not None and caller.f_code.co_name == "fetch" else None
    if not isinstance(fetcher, _UTILS.fetch._BaseDatasetFetcher):
        return CollateCall(None, None)
    code = caller.f_back.f_code  # torchdata's loop has the same name as torch's
    return CollateCall(fetcher, None if code.co_name == "_worker_loop" else f"{code.co_name} in {code.co_filename}")


def is_loader_iterator(iterator: object) -> bool:
    """Whether this is a DataLoader's own iterator, which has started its workers already."""
    return isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter)


def reduce_tensor_subclass(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What `Tensor.__reduce_ex__` returns for a subclass, but around a plain tensor and not around its storage."""
    plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
    state = torch._utils._get_obj_state(tensor)
    return torch._tensor._rebuild_from_type_v2, (torch.Tensor.detach, type(tensor), (plain,), state)


# The class whose `__next__` every loader's iterator goes through.
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
# The one whose constructor starts the workers.
WorkersIterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter


def dataset_of(iterator: Any) -> object:
    return iterator._dataset


def workers_of(iterator: Any) -> int:
    return int(iterator._num_workers)


def keeps_workers(iterator: Any) -> bool:
    return bool(iterator._persistent_workers)
