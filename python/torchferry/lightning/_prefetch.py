import functools
import inspect
import math
import warnings
from typing import Any

from torchferry._arguments import DType, SkipKeys, at_least, key_tuple
from torchferry._move import to
from torchferry._prefetch import PATIENCE_SECONDS, prefetch
from torchferry.lightning._bases import Callback, classes
from torchferry.lightning._hand_off import Lender
from torchferry.lightning._read_ahead import ReadAhead, leave_loader_as_it_was, read_ahead_of


def _validate_amid_fit(trainer: Any) -> Any:
    """Takes the place of the validation loop's `run`, whose loaders may share a dataset with those of training."""
    if (training := read_ahead_of(trainer.fit_loop)) is not None:
        training.pause()
    loop = trainer.fit_loop.epoch_loop.val_loop
    return type(loop).run(loop)


def _batch_to_device(trainer: Any, skip_keys: SkipKeys, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
    """Takes the place of the strategy's method, which would move the values that were skipped."""
    strategy = trainer.strategy
    loop = trainer.fit_loop if trainer.training else trainer._active_loop
    if read_ahead_of(loop) is None:
        return type(strategy).batch_to_device(strategy, batch, device, dataloader_idx)
    batch = to(batch, device or strategy.root_device, skip_keys=skip_keys)
    return trainer.lightning_module._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)


def _overrides(owner: object, hook: str) -> bool:
    method = getattr(owner, hook, None)
    defaults = [getattr(hooks, hook) for hooks in classes("core.hooks.DataHooks")]
    return method is not None and getattr(method, "__func__", method) not in defaults


def _obstacle(trainer: Any, step: str) -> str | None:
    """Why moving batches ahead of the loop would change what the program does."""
    for owner in (trainer.lightning_module, trainer.datamodule):
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device"):
            if _overrides(owner, hook):
                return f"{type(owner).__name__}.{hook} must see each batch before it is moved"
    if "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, step)).parameters:
        return f"{step} takes dataloader_iter, and moves its batches itself"
    return None


class Prefetch(Callback):  # type: ignore[misc]
    """Gives every loop of a `Trainer` batches that were coalesced and copied while the step before was computing.

    It reads from the loaders as Lightning has prepared them, so each rank keeps its own shard, and their workers get
    the hand-off of `collate`. A checkpoint holds a stateful loader's state as of the last step. Where reading ahead
    would change what the program does, it warns and leaves that loop alone. The arguments are those of `prefetch`, and
    a bad one raises TypeError or ValueError.

    >>> import lightning, torchferry as ferry
    >>> trainer = lightning.Trainer(callbacks=[ferry.lightning.Prefetch(depth=3)], barebones=True)
    """

    def __init__(
        self,
        *,
        depth: int = 2,
        thread: bool = True,
        dtype: DType = None,
        skip_keys: SkipKeys = (),
        packed: bool = False,
    ) -> None:
        self._depth = at_least(1, "depth", depth)
        self._thread = thread
        self._dtype = dtype
        self._skip_keys = key_tuple(skip_keys)
        self._packed = packed
        to((), "cpu", dtype=dtype, skip_keys=self._skip_keys)  # reports a bad argument now

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer.strategy.process_dataloader, Lender):
            trainer.strategy.process_dataloader = Lender(trainer.strategy)
        trainer.fit_loop.epoch_loop.val_loop.run = functools.partial(_validate_amid_fit, trainer)
        if self._skip_keys:
            trainer.strategy.batch_to_device = functools.partial(_batch_to_device, trainer, self._skip_keys)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # A loader may be stuck, and Lightning ignores a further Ctrl-C while it shuts down.
        for loop in (trainer.fit_loop, self._validation_loop(trainer), trainer.test_loop, trainer.predict_loop):
            self._stop(loop, PATIENCE_SECONDS)
        self._release(trainer)

    def _release(self, trainer: Any) -> None:
        if isinstance(trainer.strategy.process_dataloader, Lender):
            vars(trainer.strategy).pop("process_dataloader").take_back()
        vars(trainer.fit_loop.epoch_loop.val_loop).pop("run", None)
        leave_loader_as_it_was(trainer.fit_loop)
        if self._skip_keys:
            vars(trainer.strategy).pop("batch_to_device", None)

    def _attach(self, trainer: Any, loop: Any, step: str) -> None:
        fetcher = loop._data_fetcher
        if fetcher is None or isinstance(fetcher.combined_loader, ReadAhead):
            return
        if (obstacle := _obstacle(trainer, step)) is not None:
            unused = "Its dtype and skip_keys do not apply. " if self._dtype is not None or self._skip_keys else ""
            warnings.warn(
                f"The batches of {step} are not prefetched: {obstacle}. {unused}"
                "After torchferry.compat.install(), Lightning's own transfer still coalesces them.",
                stacklevel=1,
            )
            return
        device = trainer.strategy.root_device
        options: dict[str, Any] = {"dtype": self._dtype, "skip_keys": self._skip_keys, "packed": self._packed}
        # For a loader without a length, Lightning has taken the first batch already.
        fetcher.batches = to(fetcher.batches, device, **options)
        start = functools.partial(prefetch, device=device, depth=self._depth, thread=self._thread, **options)
        fetcher.iterator = ReadAhead(loop, start)
        fetcher.setup(fetcher.iterator)

    @staticmethod
    def _stop(loop: Any, patience: float = math.inf) -> None:
        """A loop may end early, and the next one may use the same loader."""
        if (reader := read_ahead_of(loop)) is not None:
            reader.stop(patience)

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
