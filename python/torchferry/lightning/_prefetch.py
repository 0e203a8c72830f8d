import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchferry._arguments import positive
from torchferry._prefetch import Prefetcher, prefetch
from torchferry.lightning._bases import Callback, classes


class _ReadAhead(Iterator[Any]):
    """Prefetches between a loop's fetcher and its CombinedLoader. The user and Lightning still see that loader."""

    def __init__(self, fetcher: Any, start: Callable[[Iterable[Any]], Prefetcher[Any]]) -> None:
        self._fetcher = fetcher
        self._loader = fetcher.combined_loader
        self._start = start
        self._running: tuple[Prefetcher[Any], Iterator[Any]] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "_ReadAhead":
        self.stop()
        iter(self._loader)
        return self

    def __next__(self) -> Any:
        # Starts here and not in `iter`, after which Lightning still sets the sampler's epoch and a resumed batch count.
        if self._running is None:
            prefetcher = self._start(self._rest_of_epoch())
            self._running = prefetcher, iter(prefetcher)
        return next(self._running[1])

    def _rest_of_epoch(self) -> Iterator[Any]:
        """No batch past the loop's limit is taken, since a stream that continues in the next epoch would lose it."""
        length, fetched = self._fetcher.length, self._fetcher.fetched
        batches = iter(self._loader.__next__, None)  # `iter(loader)` would start it again
        return batches if length is None else itertools.islice(batches, max(length - fetched, 1))

    def stop(self) -> None:
        if self._running is not None:
            self._running[0].close()
            self._running = None

    def reset(self) -> None:
        self.stop()
        self._loader.reset()


def _overrides(owner: object, hook: str) -> bool:
    method = getattr(owner, hook, None)
    defaults = [getattr(hooks, hook) for hooks in classes("core.hooks.DataHooks")]
    return method is not None and getattr(method, "__func__", method) not in defaults


def _obstacle(trainer: Any, fetcher: Any, step: str) -> str | None:
    """Why moving batches ahead of the loop would change what the program does."""
    for owner in (trainer.lightning_module, trainer.datamodule):
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device"):
            if _overrides(owner, hook):
                return f"{type(owner).__name__}.{hook} must see each batch before it is moved"
    if "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, step)).parameters:
        return f"{step} takes dataloader_iter, and moves its batches itself"
    for loader in fetcher.combined_loader.flattened:
        if step == "training_step" and hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            return f"a checkpoint would hold the state of a {type(loader).__name__} that is ahead of the loop"
    return None


class Prefetch(Callback):  # type: ignore[misc]
    """Gives every loop of a `Trainer` batches that were coalesced and copied while the step before was computing.

    It reads from the loaders as Lightning has prepared them, so each rank keeps its own shard. Where reading ahead
    would change what the program does, it warns and leaves that loop alone. The arguments are those of `prefetch`.

    >>> import lightning, torchferry as ferry
    >>> trainer = lightning.Trainer(callbacks=[ferry.lightning.Prefetch(depth=3)], barebones=True)
    """

    def __init__(self, *, depth: int = 2, thread: bool = True, packed: bool = False) -> None:
        self._depth = positive("depth", depth)
        self._thread = thread
        self._packed = packed

    def _attach(self, trainer: Any, loop: Any, step: str) -> None:
        fetcher = loop._data_fetcher
        if fetcher is None or isinstance(fetcher.combined_loader, _ReadAhead):
            return
        if (obstacle := _obstacle(trainer, fetcher, step)) is not None:
            warnings.warn(
                f"The batches of {step} are not prefetched: {obstacle}. "
                "After torchferry.compat.install(), Lightning's own transfer still coalesces them.",
                stacklevel=1,
            )
            return
        device = trainer.strategy.root_device

        def start(batches: Iterable[Any]) -> Prefetcher[Any]:
            return prefetch(batches, device, depth=self._depth, thread=self._thread, packed=self._packed)

        fetcher.iterator = _ReadAhead(fetcher, start)
        fetcher.setup(fetcher.iterator)

    @staticmethod
    def _stop(loop: Any) -> None:
        """A loop may end early, and the next one may use the same loader."""
        iterator = getattr(loop._data_fetcher, "iterator", None)
        if isinstance(iterator, _ReadAhead):
            iterator.stop()

    @staticmethod
    def _validation_loop(trainer: Any) -> Any:
        return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer, trainer.fit_loop, "training_step")  # a resumed epoch gets no on_train_epoch_start

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer, trainer.fit_loop, "training_step")  # the loaders may have been reloaded

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop(trainer.fit_loop)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer, self._validation_loop(trainer), "validation_step")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop(self._validation_loop(trainer))

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer, trainer.test_loop, "test_step")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer, trainer.predict_loop, "predict_step")
