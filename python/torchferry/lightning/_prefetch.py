import functools
import inspect
import math
import time
import warnings
from dataclasses import dataclass
from typing import Any

from torchferry import _C
from torchferry._adapters import lightning
from torchferry._adapters.lightning import classes
from torchferry._loading import handoff
from torchferry._loading.collate import collate
from torchferry._loading.prefetch import PrefetchStats
from torchferry._loading.run_ahead import RunAhead
from torchferry._loading.workers import has_private_batches, is_trusted, worker_loader
from torchferry._support.arguments import DType, SkipKeys, at_least, key_tuple
from torchferry._support.patches import Patches
from torchferry._transfer.exit import register_exit_handler
from torchferry._transfer.to import to
from torchferry.compat._lightning import PREFETCH_POLICY
from torchferry.lightning._ahead import LoaderAhead, loader_ahead

_STRATEGY_METHODS = ("process_dataloader", "batch_to_device")
# For each of the trainer's stages, the step that takes its batches and the argument that limits them.
_STAGES = {
    "train": ("training_step", "limit_train_batches"),
    "sanity_check": ("validation_step", "limit_val_batches"),
    "validate": ("validation_step", "limit_val_batches"),
    "test": ("test_step", "limit_test_batches"),
    "predict": ("predict_step", "limit_predict_batches"),
}


@dataclass(frozen=True)
class _Options:
    depth: int
    thread: bool | None
    dtype: DType
    skip_keys: SkipKeys
    packed: bool


@dataclass
class _Loop:
    """One of a trainer's loops, whose batches torchferry moves."""

    request: _C.Request  # for a loader that is run ahead
    mover: _C.Mover
    has_hooks: bool  # the user's code sees each batch before it moves
    has_private_batches: bool | None = None  # until its first loader is known


def _is_overridden(method: Any, base: str, name: str) -> bool:
    return method is not None and getattr(method, "__func__", method) not in (
        getattr(cls, name) for cls in classes(base)
    )


def _overrider(trainer: Any, hook: str) -> str | None:
    """The name of the module's or the data module's own `hook`, if there is one."""
    for owner in (trainer.lightning_module, trainer.datamodule):
        if _is_overridden(getattr(owner, hook, None), "core.hooks.DataHooks", hook):
            return f"{type(owner).__name__}.{hook}"
    return None


class _Run:
    """Takes the place of two of the strategy's methods for one run: that which gets each loader, and that which moves
    each batch. The trainer iterates its loaders as it always does."""

    def __init__(self, trainer: Any, options: _Options, totals: _C.PrefetchTotals) -> None:
        self._trainer = trainer
        self._totals = totals
        self._received = handoff.batches_received
        self._fetch_began = 0.0
        self._options = options
        self._own = {name: getattr(trainer.strategy, name) for name in _STRATEGY_METHODS}
        self._loops: dict[str, _Loop | None] = {}
        self._last_fetch: object = None
        self._patches = Patches()
        for name in _STRATEGY_METHODS:
            self._patches.set(trainer.strategy, name, getattr(self, name))
        if options.thread is None:  # a loader that is run ahead times itself
            self._own |= {name: getattr(trainer.profiler, name) for name in ("start", "stop")}
            self._patches.set(trainer.profiler, "start", self.start)
            self._patches.set(trainer.profiler, "stop", self.stop)

    def start(self, action: str) -> None:
        """This and `stop` take the place of the profiler's, which Lightning calls around each fetch."""
        self._own["start"](action)
        if lightning.is_fetch(action):
            self._fetch_began = time.perf_counter()

    def stop(self, action: str) -> None:
        if lightning.is_fetch(action) and self.is_active():
            self._totals.add_source_wait(time.perf_counter() - self._fetch_began)
            if handoff.batches_received != self._received:
                self._totals.note_hand_off()
        self._own["stop"](action)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets the whole trainer if its dataset or `collate_fn` leads there."""
        return vars(self) | {"_loops": {}, "_totals": None}

    def is_active(self) -> bool:
        return self._patches.has(self._trainer.strategy, _STRATEGY_METHODS[0])

    def end(self) -> None:
        self._patches.undo()
        self._loops.clear()

    def drop_early_copies(self, step: str) -> None:
        if (loop := self._loops.get(step)) is not None:
            loop.mover.clear()

    def process_dataloader(self, source: Any) -> Any:
        source = self._own["process_dataloader"](source.loader if isinstance(source, LoaderAhead) else source)
        if not self.is_active():
            return source
        if (loader := worker_loader(source)) is not None:  # Lightning may start its workers at any time
            self._patches.set(loader, "collate_fn", collate(loader.collate_fn))
        if (loop := self._current_loop()) is None:
            return source
        if (thread := self._options.thread) is None:
            loop.has_private_batches = loop.has_private_batches is not False and has_private_batches(source)
            return source
        run_ahead = functools.partial(
            RunAhead, request=loop.request, depth=self._options.depth, totals=self._totals, thread=bool(thread)
        )
        return loader_ahead(source, run_ahead, self._sure_batches)

    def _sure_batches(self) -> float:
        """How many batches the limits leave to the current loop. It is 0 once the run is over: a CombinedLoader of the
        user's keeps the loaders that it was given for later runs."""
        trainer = self._trainer
        if not self.is_active() or trainer.state.stage is None:
            return 0
        limit = getattr(trainer, _STAGES[trainer.state.stage.value][1])
        count: float = limit if isinstance(limit, int) else math.inf
        if trainer.training:
            count = lightning.batches_left_in_training_epoch(trainer)
        if trainer.training and trainer.max_steps >= 0:
            steps = math.ceil((trainer.max_steps - trainer.global_step) / max(len(trainer.optimizers), 1))
            count = min(count, steps * trainer.accumulate_grad_batches)
        return max(count, 0)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        is_from_loop = self.is_active() and not args and set(kwargs) == {"dataloader_idx"}
        if (loop := self._current_loop() if is_from_loop else None) is None:
            return self._own["batch_to_device"](batch, *args, **kwargs)
        is_private = self._is_just_fetched() and loop.has_private_batches and not loop.has_hooks
        batch = loop.mover.move(batch, exposed=not is_private)
        return lightning.after_batch_transfer(self._trainer, batch, kwargs["dataloader_idx"])

    def _is_just_fetched(self) -> bool:
        """Whether the batch comes straight from the loaders. The loop moves each as soon as it has fetched it."""
        last, self._last_fetch = self._last_fetch, lightning.latest_fetch(self._trainer)
        return self._last_fetch not in (None, last)

    def _current_loop(self) -> _Loop | None:
        if (stage := self._trainer.state.stage) is None:
            return None
        step = _STAGES[stage.value][0]
        if step not in self._loops:
            self._loops[step] = self._make_loop(step)
        return self._loops[step]

    def _make_loop(self, step: str) -> _Loop | None:
        trainer, options = self._trainer, self._options
        if (obstacle := self._obstacle(step)) is not None:
            unused = "Its dtype and skip_keys do not apply. " if options.dtype is not None or options.skip_keys else ""
            warnings.warn(
                f"The batches of {step} are not prefetched: {obstacle}. {unused}"
                "After torchferry.compat.install(), Lightning's own transfer still coalesces them.",
                stacklevel=1,
            )
            return None
        register_exit_handler("prefetch")
        _C.listen_for_announcements()
        device = _C.resolve(trainer.strategy.root_device)
        request = _C.Request(device, options.dtype, options.skip_keys, options.packed)
        totals = self._totals if options.thread is None else _C.PrefetchTotals()  # a loader that is run ahead counts
        mover = _C.Mover(request.with_policy(PREFETCH_POLICY, None), options.depth, totals)
        converts = not is_trusted(trainer.precision_plugin.convert_input)
        has_hooks = converts or _overrider(trainer, "on_before_batch_transfer") is not None
        return _Loop(request.without_identity(), mover, has_hooks)

    def _obstacle(self, step: str) -> str | None:
        """Why torchferry cannot move the batches of `step` without changing what the program does."""
        trainer = self._trainer
        if (hook := _overrider(trainer, "transfer_batch_to_device")) is not None:
            return f"{hook} moves them itself"
        if _is_overridden(self._own["batch_to_device"], "strategies.Strategy", "batch_to_device"):
            return f"{type(trainer.strategy).__name__}.batch_to_device moves them itself"
        if "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, step)).parameters:
            return f"{step} takes dataloader_iter, and moves its batches itself"
        if self._options.thread is not None and (hook := _overrider(trainer, "on_before_batch_transfer")) is not None:
            return f"{hook} must see each batch before it is moved"
        return None


class Prefetch(lightning.joined_class("callbacks.Callback")):  # type: ignore[misc]
    """Moves the batches of every loop of a `Trainer` as `prefetch` does, so that their copies hide behind compute.

    The loaders are those that Lightning has prepared, so each rank keeps its own shard, and their workers get the
    hand-off of `collate`. Where the program moves its batches itself, it warns and leaves that to the program. The
    arguments are those of `prefetch`, and a bad one raises TypeError or ValueError.

    Examples:
        >>> import lightning, torchferry as ferry
        >>> trainer = lightning.Trainer(callbacks=[ferry.lightning.Prefetch(depth=3)], barebones=True)
    """

    _totals: _C.PrefetchTotals | None = None

    def __init__(
        self,
        *,
        depth: int = 2,
        thread: bool | None = None,
        dtype: DType = None,
        skip_keys: SkipKeys = (),
        packed: bool = False,
    ) -> None:
        self._options = _Options(at_least(1, "depth", depth), thread, dtype, key_tuple(skip_keys), bool(packed))
        self._run: _Run | None = None
        to((), "cpu", dtype=dtype, skip_keys=self._options.skip_keys)  # reports a bad argument now

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()
        self._totals = self._totals or _C.PrefetchTotals()
        self._run = _Run(trainer, self._options, self._totals)

    def stats(self) -> PrefetchStats:
        """Return the totals of all loops that this callback has served in this process."""
        return PrefetchStats(*(self._totals or _C.PrefetchTotals()).read())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_totals": None}

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_run()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:  # it may have ended early, and training needs the memory
            self._run.drop_early_copies("validation_step")

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end()
