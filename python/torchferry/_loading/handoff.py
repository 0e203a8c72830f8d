"""A batch on its way from a loader's worker: pickled as the loader would, but with its tensors in shared memory."""

import functools
import io
import multiprocessing
import pickle
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import default_collate

from torchferry import _C
from torchferry._adapters.torch.data import collate_tensor_fn, default_collate_fn_map, reduce_tensor_subclass

batches_received = 0
_receiving_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_current = threading.local()

# Unpickling their objects writes to no tensor.
_TRUSTED_PACKAGES = ("abc", "builtins", "collections", "copyreg", "numpy", "torch", "torchvision", "types", "typing")
# The methods through which unpickling, and a loader's pin thread, show an object's contents to its class.
_HOOKS = ("__new__", "__reduce__", "__reduce_ex__", "__setstate__", "__slots__", "pin_memory")


class _Pickler(ForkingPickler):
    """Gives the writer each tensor that it can take. Torch's own reducers deal with the rest."""

    def __init__(self, file: io.BytesIO, writer: _C.BatchWriter) -> None:
        super().__init__(file)
        self.persistent_id = writer.persistent_id()  # type: ignore[method-assign]

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in (torch.Tensor, torch.nn.Parameter) and (obj.is_conj() or obj.is_neg()):
            return _reduce_with_signs(obj)
        if not issubclass(cls, torch.Tensor) or cls.__reduce_ex__ is not torch.Tensor.__reduce_ex__:
            return NotImplemented
        is_ordinary = cls not in self.dispatch_table and _C.can_hand_off(obj)
        return reduce_tensor_subclass(obj) if is_ordinary else NotImplemented


def _reduce_with_signs(tensor: torch.Tensor) -> Any:
    """Torch's reducer would send the memory of a lazily conjugated or negated tensor, and drop the sign."""
    if tensor.requires_grad and not tensor.is_leaf:
        return NotImplemented  # torch refuses it
    values = tensor.detach().resolve_conj().resolve_neg()
    rebuild = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor.requires_grad_
    return rebuild, (values, tensor.requires_grad)


def _is_trusted(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "builtins")).partition(".")[0] in _TRUSTED_PACKAGES


@functools.lru_cache(maxsize=256)
def _runs_user_code(cls: type) -> bool:
    """Whether receiving an instance may. A named tuple's own methods are generated."""
    own = [vars(base) for base in cls.__mro__ if not _is_trusted(base) and "_fields" not in vars(base)]
    is_filled_by_its_methods = bool(own) and issubclass(cls, Collection) and not issubclass(cls, torch.Tensor)
    return is_filled_by_its_methods or any(hook in members for members in own for hook in _HOOKS)


class _Unpickler(pickle.Unpickler):
    """Notes whether the user's code has seen the tensors, whose copy may have begun."""

    has_run_user_code = False

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        self.has_run_user_code |= _runs_user_code(found) if isinstance(found, type) else not _is_trusted(found)
        return found


class _Ticket:
    """What a worker sends in place of a batch. It unpickles into the batch."""

    def __init__(self, ticket: bytes) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._ticket,)


def send(collate_fn: Callable[[Any], Any], samples: Any, loader: int, worker: int, workers: int) -> _Ticket:
    """Collate the samples, write the batch into shared memory, and announce it to the loader's process."""
    writer, structure = _C.BatchWriter(), io.BytesIO()
    _Pickler(structure, writer).dump(_collate_into(writer, collate_fn, samples))
    parent: Any = multiprocessing.parent_process()
    return _Ticket(writer.finish(structure.getvalue(), loader, worker, workers, parent.pid))


def _receive(ticket: bytes) -> Any:
    global batches_received
    tensors, structure, number = _C.deliver(ticket)
    batches_received += 1
    if not hasattr(_current, "has_received"):
        _current.has_received = True
        _receiving_threads.add(threading.current_thread())
    unpickler = _Unpickler(io.BytesIO(structure))
    unpickler.persistent_load = tensors.__getitem__  # type: ignore[method-assign]
    batch = unpickler.load()
    if unpickler.has_run_user_code:
        _C.mark_exposed(number)
    return batch


def may_have_received_since(count: int) -> bool:
    """Whether a batch that a loader has yielded since `batches_received` was `count` may have had the hand-off.

    A loader's pin thread may have received it before then.
    """
    others = (thread for thread in threading.enumerate() if thread.daemon and thread is not threading.current_thread())
    return batches_received != count or any(thread in _receiving_threads for thread in others)


def _collate_into(writer: _C.BatchWriter, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    """Has `default_collate` stack straight into the writer's memory, also where a custom function calls it."""
    if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = _stack  # for the rest of the worker's life
    if default_collate_fn_map.get(torch.Tensor) is not _stack:  # the user has a function of their own
        return collate_fn(samples)
    try:
        _current.writer = writer
        if collate_fn is default_collate and not any(issubclass(dict, kind) for kind in default_collate_fn_map):
            return writer.collate(samples, default_collate)
        return collate_fn(samples)
    finally:
        _current.writer = None


def _stack(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Torch's function for tensors, but into the batch that this thread is collating, if there is one."""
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
