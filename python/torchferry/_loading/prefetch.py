from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from torchferry import _C
from torchferry._loading.guards import Guarded, refuse_running_ahead
from torchferry._loading.in_step import InStep
from torchferry._loading.run_ahead import RunAhead, is_stateful
from torchferry._support.arguments import Device, DType, SkipKeys, at_least
from torchferry._transfer.exit import register_exit_handler

T = TypeVar("T")

FORWARDED = frozenset({"dataset", "sampler", "batch_sampler", "batch_size", "set_epoch"})


@dataclass(frozen=True)
class PrefetchStats:
    """Totals over all epochs. If both waits are small beside the loop's run time, faster transfers would not help."""

    batches: int
    """How many the loop has received."""
    source_wait: float
    """Seconds that the loop waited while the source was producing a batch."""
    copy_wait: float
    """Seconds that the loop's thread spent on moving batches, and that the device has stood still for them so far."""
    hand_off: bool
    """Whether a loader's workers have sent their batches by torchferry's hand-off."""


class Prefetcher(Guarded, Generic[T]):
    """An iterable of batches that are on their device, from `prefetch`.

    It has `len`, `state_dict` and `load_state_dict` where its source has. Leaving a `with` block calls `close`.
    """

    def __init__(self, source: Iterable[T], request: _C.Request, depth: int, thread: bool | None) -> None:
        super().__init__(source)
        self._totals = _C.PrefetchTotals()
        arguments = source, request, depth, self._totals
        self._epochs = InStep(*arguments) if thread is None else RunAhead(*arguments, bool(thread))

    def __iter__(self) -> Iterator[T]:
        return self._epochs.iterate()

    def close(self) -> None:
        """End the open epochs, and wait until the source is no longer in use. A new epoch may follow."""
        self._epochs.close()

    def __enter__(self) -> "Prefetcher[T]":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def stats(self) -> PrefetchStats:
        """Return what the loop has received and waited for."""
        return PrefetchStats(*self._totals.read())

    if TYPE_CHECKING:  # at run time, a prefetcher has these only if its source has

        def __len__(self) -> int: ...
        def state_dict(self) -> Any: ...
        def load_state_dict(self, state: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        if name in FORWARDED:
            return getattr(self._source, name)
        if name in ("state_dict", "load_state_dict"):
            raise AttributeError(f"A prefetcher has {name} only if its source has state_dict and load_state_dict.")
        raise AttributeError(
            f"A prefetcher has no attribute {name!r}. It forwards only {', '.join(sorted(FORWARDED))}."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and hasattr(self._source, name) and not hasattr(type(self), name):
            raise AttributeError(f"Set {name!r} on the prefetcher's source. On the prefetcher it would have no effect.")
        super().__setattr__(name, value)


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(cast(Sized, self._source))

    def __bool__(self) -> bool:
        return True  # a DataLoader over an iterable dataset has a `__len__` that raises


class _StatefulPrefetcher(Prefetcher[T]):
    def state_dict(self) -> Any:
        """Return the source's own state as of the last batch that the loop received, or raise what the source did."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Load `state` into the source. A source that is run ahead is stopped first, and its batches are dropped."""
        self._epochs.load_state_dict(state)


class _SizedStatefulPrefetcher(_SizedPrefetcher[T], _StatefulPrefetcher[T]):
    pass


def _class_for(source: Iterable[T]) -> type[Prefetcher[T]]:
    if is_stateful(source):
        return _SizedStatefulPrefetcher if isinstance(source, Sized) else _StatefulPrefetcher
    return _SizedPrefetcher if isinstance(source, Sized) else Prefetcher


def prefetch(
    iterable: Iterable[T],
    device: Device,
    *,
    depth: int = 2,
    thread: bool | None = None,
    dtype: DType = None,
    skip_keys: SkipKeys = (),
    packed: bool = False,
) -> Prefetcher[T]:
    """Iterate over `iterable` with each batch on `device`, and hide the copies behind the loop's compute.

    The source advances when and where a plain loop would advance it, so the program's results stay the same. Each batch
    is what `to` would give, ordered on the stream that is current when it is taken.

    Args:
        iterable: Any iterable. The batches that a DataLoader's workers have finished, and those of a list or a tuple,
            are copied ahead of the loop. Such workers also get the hand-off of `collate`.
        device: As for `to`; a missing index is filled in now.
        depth: How many batches are copied ahead.
        thread: True runs the source itself `depth` batches ahead on a background thread, and False on the loop's. That
            changes when its code runs, and so the order of random draws and how far it is read.
        dtype: As for `to`.
        skip_keys: As for `to`.
        packed: As for `to`.

    Returns:
        A `Prefetcher`, which can be iterated once per epoch.

    Raises:
        TypeError, ValueError: An argument is invalid, or `thread` is given for a loader that accelerate has prepared.

    Examples:
        >>> import torch, torchferry as ferry
        >>> loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, num_workers=1)
        >>> [batch.sum().item() for batch in ferry.prefetch(loader, "sim:0")]
        [1, 5]
    """
    if thread is not None:
        refuse_running_ahead(iterable)
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"prefetch needs an iterable, but got a {type(iterable).__name__}.")
    request = _C.Request(device, dtype, skip_keys, bool(packed))
    register_exit_handler("prefetch")
    return _class_for(iterable)(iterable, request, at_least(1, "depth", depth), thread)
