"""Watches a running program: finds its steps, and gathers what the report needs."""

import contextlib
import inspect
import operator
import os
import random
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import IterableDataset

import torchferry as ferry
from torchferry import _C, _sim
from torchferry._adapters.torch.data import LoaderIterator, WorkersIterator, dataset_of, keeps_workers, workers_of
from torchferry._adapters.torch.dynamo import never_compiled, set_frame_compiler
from torchferry._C import Activity
from torchferry._loading import handoff, in_step, run_ahead
from torchferry._offload.attach.calls import Call
from torchferry._support.patches import Patches
from torchferry._tools.profile.findings import Beat, Counts, Findings, Line, Loader, Tally, Waits
from torchferry.sim._frames import Frame, is_users, library_frame, user_frame

WARM_UP_STEPS = 3
# Watching every operator slows the host, so after a dataset's first steps one in so many is observed.
_FIRST_STEPS, _ONE_IN = WARM_UP_STEPS + 16, 10
_MOST_LOADERS = 16
_POLLS = 3  # a simulator says twice that an event has not passed


def _uncompiled(function: Callable[..., None]) -> Callable[..., None]:
    """These run inside the program's compiled functions, whose compilation they must not change."""

    @never_compiled("torchferry's profile is not compiled.")
    def run(*args: Any) -> None:
        compiler = set_frame_compiler(None)
        try:
            function(*args)
        finally:
            set_frame_compiler(compiler)

    return run


def _sampling_weights() -> Iterator[int]:
    """How many steps each stands for. The choice within a run of steps is random, since loops have periods."""
    generator = random.Random(0)
    while True:
        chosen = generator.randrange(_ONE_IN)
        yield from (_ONE_IN * (index == chosen) for index in range(_ONE_IN))


def _rank() -> str | None:
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return str(torch.distributed.get_rank()) if has_group else os.environ.get("RANK")


def _callers() -> Line:
    frames: list[Frame] = []
    frame = inspect.currentframe()
    while frame is not None and not (frames and is_users(frames[-1].file)):
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    stack = tuple(reversed(frames))
    return user_frame(stack) if is_users(stack[0].file) else None, library_frame(stack)


class Session:
    """It starts when it is made."""

    def __init__(self) -> None:
        self.is_closed = False
        self._found = Findings()
        self._warm_up = Tally()
        self._beat: Beat | None = None
        self._steps = 0
        self._is_warm_up = True
        self._updates = 0  # by optimizers, in this step
        self._weight = 0  # how many steps this one stands for
        self._waits = Waits()  # in this step
        self._counts = Counts()  # so far in this step, except that the bytes are those before it
        self._thread = threading.get_ident()
        self._weights = _sampling_weights()
        self._loaders: dict[tuple[int, Frame | None], Loader] = {}  # by the id of the dataset, and the loop's line
        self._loader_of: weakref.WeakKeyDictionary[Any, Loader | None] = weakref.WeakKeyDictionary()  # an iterator
        self._loader: Loader | None = None  # the latest
        self._epochs: weakref.WeakSet[Any] = weakref.WeakSet()  # the iterators that are under way
        self._loops: set[Line] = set()  # that have begun an epoch
        self._starting = 0.0  # the seconds that the coming epoch's workers have taken to start
        self._unpickling = 0.0  # seconds in this step, on any thread
        self._depth = 0  # of sources that iterate other sources
        self._first_result: Line | None = None
        self._results: set[Line] = set()
        self._streamers: weakref.WeakSet[_C.WeightStreamer] = weakref.WeakSet()
        self._virtual_now = 0.0
        self._received = handoff.batches_received
        self._profile = _C.StepProfile(self._note_wait)
        self._hook = register_optimizer_step_post_hook(self._after_optimizer)
        self._patches = patches = Patches()
        for source in (LoaderIterator, in_step._Epoch, run_ahead._Epoch):  # noqa: SLF001
            patches.wrap(source, "__next__", self._next_batch)
        patches.wrap(WorkersIterator, "__init__", self._start_workers)
        patches.wrap(Call, "_run_outermost", self._run_offloaded)
        patches.set(ForkingPickler, "loads", staticmethod(self._timed(ForkingPickler.loads)))
        for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event, torch.accelerator):
            patches.wrap(owner, "synchronize", self._synchronize)

    def abandon(self) -> None:
        self.is_closed = True
        self._patches.undo()
        self._hook.remove()
        self._profile.close()

    def close(self, may_wait: bool) -> Findings:
        """The step that is under way is left out, since it includes the program's end."""
        self.abandon()
        found = self._found
        self._profile.end_step(False)
        found.device = self._profile.device
        with contextlib.suppress(RuntimeError):  # the device may be what has ended the program
            if may_wait and found.device is not None and self._steps > 1:
                torch.accelerator.synchronize(found.device)
            for _ in range(_POLLS):
                self._warm_up.times, found.tally.times = self._profile.totals()
        found.loader = max(self._loaders.values(), key=lambda loader: loader.seconds, default=None)
        if found.tally.times is None or not found.tally.times.steps:
            found.tally = self._warm_up
        found.has_hand_off = handoff.batches_received != self._received
        return found

    def _is_loop_thread(self) -> bool:
        return not self.is_closed and threading.get_ident() == self._thread

    def _after_optimizer(self, *_: object) -> None:
        if torch.compiler.is_compiling() or not self._is_loop_thread():
            return
        self._updates += 1
        if self._updates > _FIRST_STEPS and not self._epochs:  # this loop has no loader, although an earlier one had
            self._beat = Beat.OPTIMIZER
        self._next_step(Beat.OPTIMIZER)

    @_uncompiled
    def _next_step(self, beat: Beat, loop: Line | None = None) -> None:
        """`loop` is given for the first batch of an epoch."""
        if not self._is_loop_thread() or beat < (self._beat or 0):
            return
        # A few steps of a lower kind were part of the set-up, and so is the time before a new loop.
        is_new_kind = beat != self._beat and beat not in self._found.beats
        is_new_loop = loop is not None and loop not in self._loops
        if is_new_kind and (self._steps <= _FIRST_STEPS or self._beat == Beat.RESULT):
            self._forget_steps()
        elif is_new_kind or (is_new_loop and self._counts.steps == 0):
            self._profile.end_step(False)
        else:
            self._end_step()
        self._beat = beat
        self._begin_step(beat, begins_epoch=loop is not None)

    def _forget_steps(self) -> None:
        self._profile.end_step(False)
        self._profile.forget()
        self._found.tally, self._warm_up, self._steps = Tally(), Tally(), 0
        self._found.beats.clear()

    def _end_step(self) -> None:
        self._profile.end_step(True)
        tally, step = self._warm_up if self._is_warm_up else self._found.tally, self._counts
        moved, weights = ferry.stats().bytes - step.engine_bytes, self._weight_bytes() - step.weight_bytes
        step = step._replace(unpickling=self._unpickling, engine_bytes=moved, weight_bytes=weights)
        tally.counts = Counts(*map(operator.add, tally.counts, step))
        tally.waits.add(self._waits, self._weight)
        tally.observed_steps += step.steps * (self._weight > 0)

    def _begin_step(self, beat: Beat, begins_epoch: bool) -> None:
        found = self._found
        self._steps += 1
        self._is_warm_up = self._steps <= WARM_UP_STEPS
        found.beats[beat] += 1
        found.rank = found.rank or _rank()
        count = min(self._steps, self._loader.batches + 1) if self._loader and beat == Beat.BATCH else self._steps
        is_needed = count <= _FIRST_STEPS or begins_epoch or beat == Beat.RESULT or self._profile.lacks_samples()
        self._weight = 1 if is_needed else next(self._weights)
        self._updates, self._unpickling, self._waits = 0, 0.0, Waits(steps=1)
        self._counts = Counts(1, engine_bytes=ferry.stats().bytes, weight_bytes=self._weight_bytes())
        device = self._profile.device
        found.is_simulated = device is not None and _sim.device_count() > 0 and device.type == _sim.device_type()
        self._virtual_now = _sim.now() if found.is_simulated else 0
        self._profile.begin_step(self._weight, found.is_simulated, self._is_warm_up)

    def _leave_epoch(self, iterator: Any) -> None:
        """What follows is no step. Its time counts if an earlier loop goes on afterwards."""
        self._epochs.discard(iterator)  # persistent workers use it again
        self._profile.leave_epoch()
        self._steps -= 1
        self._found.beats[Beat.BATCH] -= 1
        self._weight, self._waits, self._counts = 1, Waits(), self._counts._replace(steps=0)

    def _weight_bytes(self) -> int:
        return sum(streamer.traffic().bytes for streamer in list(self._streamers))

    @contextlib.contextmanager
    def _in_source(self) -> Iterator[None]:
        self._profile.set_activity(Activity.SOURCE)
        began = time.perf_counter()
        try:
            self._depth += 1
            yield
        finally:
            self._depth -= 1
            self._profile.set_activity(Activity.OTHER)
            self._counts = self._counts._replace(in_source=self._counts.in_source + time.perf_counter() - began)

    def _start_workers(self, original: Callable[..., None], *args: Any) -> None:
        if self._depth > 0 or not self._is_loop_thread():
            return original(*args)
        before = self._counts.in_source
        with self._in_source():
            original(*args)
        self._starting = self._counts.in_source - before
        return None

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        self._note_source(iterator)
        if self._depth > 0 or not self._is_loop_thread():
            return original(iterator)
        loop = None if iterator in self._epochs else _callers()
        self._epochs.add(iterator)
        self._next_step(Beat.BATCH, loop)
        if loop is not None and len(self._loops) < _MOST_LOADERS:
            self._loops.add(loop)
        try:
            with self._in_source():
                batch = original(iterator)
        except StopIteration:
            self._leave_epoch(iterator)
            raise
        seconds, self._starting = self._counts.in_source + self._starting, 0
        if self._loader is not None:
            self._loader.batches += 1
            self._loader.seconds += seconds * (not self._is_warm_up)
            self._loader.first_seconds += seconds * (not self._is_warm_up and loop is not None)
        if self._is_warm_up:
            self._note_batch(batch)
        return batch

    def _note_source(self, iterator: Any) -> None:
        if not isinstance(iterator, LoaderIterator):
            self._found.is_prefetched = True
            self._found.runs_ahead |= isinstance(iterator, run_ahead._Epoch)  # noqa: SLF001
            return
        if iterator not in self._loader_of:
            dataset, line = dataset_of(iterator), _callers()[0]
            loader = Loader(workers_of(iterator), keeps_workers(iterator), isinstance(dataset, IterableDataset), line)
            if (id(dataset), line) in self._loaders or len(self._loaders) < _MOST_LOADERS:
                self._loader = self._loaders.setdefault((id(dataset), line), loader)
            self._loader_of[iterator] = self._loader
        self._loader = self._loader_of[iterator]

    def _note_batch(self, batch: Any) -> None:
        try:
            tensors = [one for one in _C.leaves(batch) if one.layout == torch.strided]
        except ValueError:  # a cycle, which is the program's own business
            return
        images = (one for one in tensors if one.is_floating_point() and one.dim() >= 3 and min(one.shape[-2:]) >= 16)
        self._found.batch_bytes = sum(one.nbytes for one in tensors)
        self._found.float_bytes = sum(one.nbytes for one in tensors if one.is_floating_point() and one.itemsize > 2)
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        self._found.iterated_by = frozenset(name.partition(".")[0] for name in callers)
        self._found.image_bytes_saved = sum(one.nbytes - one.numel() for one in images if one.shape[-3] in (1, 3))

    def _run_offloaded(self, original: Callable[..., Any], call: Call, *args: Any) -> Any:
        streamer = call._state.attachment.streamer  # noqa: SLF001
        if streamer not in self._streamers:
            self._counts = self._counts._replace(weight_bytes=self._counts.weight_bytes + streamer.traffic().bytes)
            self._streamers.add(streamer)
        self._found.is_offloaded = True
        self._next_step(Beat.FORWARD)
        return original(call, *args)

    def _timed(self, loads: Callable[..., Any]) -> Callable[..., Any]:
        def timed_loads(*args: Any, **kwargs: Any) -> Any:
            """A batch from a worker is unpickled by the loop's thread, or by the loader's pin thread."""
            began = time.perf_counter()
            try:
                return loads(*args, **kwargs)
            finally:
                self._unpickling += time.perf_counter() - began

        return timed_loads

    def _synchronize(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._depth > 0 or not self._is_loop_thread():
            return original(*args, **kwargs)
        self._profile.set_activity(Activity.WAITING_FOR_DEVICE)
        began = time.perf_counter()
        try:
            result = original(*args, **kwargs)
        finally:
            self._profile.set_activity(Activity.OTHER)
        self._note_wait(time.perf_counter() - began, False)
        return result

    @_uncompiled
    def _note_wait(self, seconds: float, is_upload: bool) -> None:
        has_other_beat = (self._beat or 0) > Beat.RESULT
        if has_other_beat and not self._weight:
            return
        if self._found.is_simulated:
            before, self._virtual_now = self._virtual_now, _sim.now()
            seconds = max(self._virtual_now - before, 0) / 1e3
        self._waits.note(line := _callers(), 1, seconds)
        self._waits.for_results += not is_upload
        if not is_upload and not has_other_beat:
            self._note_result(line)

    def _note_result(self, line: Line) -> None:
        """Without a better sign of steps, they end at the first line that reads a result twice."""
        if self._beat is None and line not in self._results:
            self._results.add(line)
        elif self._beat is None or line == self._first_result:
            self._first_result = line
            self._next_step(Beat.RESULT)
