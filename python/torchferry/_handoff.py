"""A batch on its way from a loader's worker: pickled as the loader would, but with its tensors in shared memory."""

import io
import pickle
import threading
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import default_collate

from torchferry import _C
from torchferry._private_torch import collate_tensor_fn, default_collate_fn_map, reduce_tensor_subclass

batches_received = 0
_current = threading.local()


class _Pickler(ForkingPickler):
    """Gives the writer each tensor that it can take. Torch's own reducers deal with the rest."""

    def __init__(self, file: io.BytesIO, writer: _C.BatchWriter) -> None:
        super().__init__(file)
        self.persistent_id = writer.persistent_id()  # type: ignore[method-assign]

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if not issubclass(cls, torch.Tensor) or cls.__reduce_ex__ is not torch.Tensor.__reduce_ex__:
            return NotImplemented
        is_ordinary = cls not in self.dispatch_table and _C.can_hand_off(obj)
        return reduce_tensor_subclass(obj) if is_ordinary else NotImplemented


class _Unpickler(pickle.Unpickler):
    """Unlike its base, it can be given a `persistent_load` in every release of Python."""


class _Ticket:
    """What a worker sends in place of a batch. It unpickles into the batch."""

    def __init__(self, ticket: bytes) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._ticket,)


def send(collate_fn: Callable[[Any], Any], samples: Any) -> _Ticket:
    """Collate the samples, and write the batch into shared memory."""
    writer, structure = _C.BatchWriter(), io.BytesIO()
    _Pickler(structure, writer).dump(_collate_into(writer, collate_fn, samples))
    return _Ticket(writer.finish(structure.getvalue()))


def _receive(ticket: bytes) -> Any:
    global batches_received
    tensors, structure = _C.read_batch(ticket)
    batches_received += 1
    unpickler = _Unpickler(io.BytesIO(structure))
    unpickler.persistent_load = tensors.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


def _collate_into(writer: _C.BatchWriter, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    """Has `default_collate` stack straight into the writer's memory, also where a custom function calls it."""
    if default_collate_fn_map.get(torch.Tensor) is not collate_tensor_fn:  # the user has a function of their own
        return collate_fn(samples)
    default_collate_fn_map[torch.Tensor], _current.writer = _stack, writer
    try:
        if collate_fn is default_collate and not any(issubclass(dict, kind) for kind in default_collate_fn_map):
            return writer.collate(samples, default_collate)
        return collate_fn(samples)
    finally:
        _current.writer = None
        if default_collate_fn_map.get(torch.Tensor) is _stack:
            default_collate_fn_map[torch.Tensor] = collate_tensor_fn


def _stack(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Torch's function for tensors, but into the batch that this thread is collating. A user may keep a reference."""
    writer = getattr(_current, "writer", None)
    if writer is None:
        return collate_tensor_fn(samples)
    if (stacked := writer.stack(samples)) is not None:
        return stacked
    # Subclasses and mixed dtypes need `torch.stack` itself. Anything else is left to torch, with its errors.
    if not all(isinstance(sample, torch.Tensor) and _C.can_hand_off(sample) for sample in samples):
        return collate_tensor_fn(samples)
    first = samples[0]
    return torch.stack(samples, out=first.new(writer.empty((len(samples), *first.shape), first.dtype)))  # type: ignore[arg-type]
