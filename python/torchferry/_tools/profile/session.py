"""Watches a running program: finds its steps, and gathers what the report needs."""

import contextlib
import enum
import inspect
import os
import random
import threading
import time
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import IterableDataset

import torchferry as ferry
from torchferry import _C, _sim
from torchferry._adapters.torch.data import LoaderIterator, dataset_of, keeps_workers, workers_of
from torchferry._adapters.torch.dynamo import never_compiled, set_frame_compiler
from torchferry._loading import handoff, in_step, run_ahead
from torchferry._offload.attach.calls import Call
from torchferry._support.patches import Patches
from torchferry.sim._frames import Frame, is_users, library_frame, user_frame

WARM_UP_STEPS = 3
# Watching every operator slows the host, so after a dataset's first steps one in so many is observed.
_FULLY_OBSERVED_STEPS, _ONE_IN = 16, 10
_MOST_LINES, _MOST_LOADERS = 1000, 16
_POLLS = 3  # a simulator says twice that an event has not passed
_TIMES = ("steps", "source", "copies", "weights", "compute", "host", "plain_bytes")
Line = tuple[Frame | None, Frame | None]  # the user's, and a library's beneath it


class Beat(enum.IntEnum):
    """What ends a step. The highest that the program has is used."""

    RESULT = 1
    FORWARD = 2
    OPTIMIZER = 3
    BATCH = 4


@dataclass
class Tally:
    """Sums over some steps. `times` is of those that the device has finished, and the rest of all `steps`."""

    steps: int = 0
    times: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_TIMES, 0.0))
    in_source: float = 0  # seconds of the host
    unpickling: float = 0
    engine_bytes: int = 0
    weight_bytes: int = 0
    waits: dict[Line, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0, 0.0]))  # count and seconds

    def add(self, step: "Tally") -> None:
        """The step stands for `step.steps` like it."""
        self.steps += step.steps
        for name in ("in_source", "unpickling", "engine_bytes", "weight_bytes"):
            setattr(self, name, getattr(self, name) + getattr(step, name) * step.steps)
        for line, (count, seconds) in step.waits.items():
            if line in self.waits or len(self.waits) < _MOST_LINES:
                self.waits[line][0] += count * step.steps
                self.waits[line][1] += seconds * step.steps


@dataclass
class Loader:
    workers: int
    keeps_workers: bool  # between epochs
    is_stream: bool  # so each worker iterates the dataset itself
    line: Frame | None  # that iterates it
    batches: int = 0
    seconds: float = 0  # that the loop has waited for them
    first_seconds: float = 0  # of those, for the first batches of epochs


@dataclass
class Findings:
    tally: Tally = field(default_factory=Tally)
    rank: str | None = None
    beat: Beat | None = None
    steps: int = 0  # observed or not
    device: torch.device | None = None
    is_simulated: bool = False
    measured_steps: int = 0
    loader: Loader | None = None  # that the loop has waited for the longest
    is_prefetched: bool = False
    has_hand_off: bool = False
    is_offloaded: bool = False
    iterated_by: frozenset[str] = frozenset()  # the packages on the stack when the loader is asked for a batch
    batch_bytes: int = 0
    float_bytes: int = 0  # of those, in 32 bits or more
    image_bytes_saved: int = 0  # if its floating-point images were uint8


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
        self._step: Tally | None = None  # if one is being observed
        self._thread = threading.get_ident()
        self._weights = _sampling_weights()
        self._loaders: dict[int, Loader] = {}  # by the id of the dataset
        self._loader: Loader | None = None  # the latest
        self._epochs: weakref.WeakSet[Any] = weakref.WeakSet()  # the iterators that are under way
        self._depth = 0  # of sources that iterate other sources
        self._first_result: Line | None = None
        self._results: set[Line] = set()
        self._streamers: weakref.WeakSet[_C.WeightStreamer] = weakref.WeakSet()
        self._bytes_before = self._weight_bytes_before = 0
        self._virtual_now = 0.0
        self._received = handoff.batches_received
        self._profile = _C.StepProfile(self._note_wait)
        self._hook = register_optimizer_step_post_hook(self._after_optimizer)
        self._patches = patches = Patches()
        for source in (LoaderIterator, in_step._Epoch, run_ahead._Epoch):  # noqa: SLF001
            patches.wrap(source, "__next__", self._next_batch)
        patches.wrap(Call, "_run_outermost", self._run_offloaded)
        patches.set(ForkingPickler, "loads", staticmethod(self._timed(ForkingPickler.loads)))
        for module in (torch.cuda, torch.accelerator):
            patches.wrap(module, "synchronize", self._synchronize)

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
            if may_wait and found.device is not None and found.steps > 1:
                torch.accelerator.synchronize(found.device)
            for _ in range(_POLLS):
                self._collect()
        found.loader = max(self._loaders.values(), key=lambda loader: loader.seconds, default=None)
        if not found.tally.times["steps"]:
            found.tally, found.measured_steps = self._warm_up, self._warm_up.steps
        found.has_hand_off = handoff.batches_received != self._received
        return found

    def _after_optimizer(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._beat(Beat.OPTIMIZER)

    @_uncompiled
    def _beat(self, beat: Beat, begins_epoch: bool = False) -> None:
        found = self._found
        if self.is_closed or threading.get_ident() != self._thread or beat < (found.beat or 0):
            return
        is_first = beat != found.beat
        self._profile.end_step(not is_first)
        if is_first:
            self._profile.forget()
            found.beat, found.tally, self._warm_up = beat, Tally(), Tally()
            found.steps = found.measured_steps = 0
        elif self._step is not None:
            self._step.engine_bytes = ferry.stats().bytes - self._bytes_before
            self._step.weight_bytes = self._weight_bytes() - self._weight_bytes_before
            (self._warm_up if found.steps <= WARM_UP_STEPS else found.tally).add(self._step)
            found.measured_steps += found.steps > WARM_UP_STEPS
        self._collect()
        found.steps += 1
        found.rank = found.rank or _rank()
        count = min(found.steps, self._loader.batches + 1) if self._loader and beat == Beat.BATCH else found.steps
        is_early = begins_epoch or count <= WARM_UP_STEPS + _FULLY_OBSERVED_STEPS
        weight = 1 if is_early or beat == Beat.RESULT else next(self._weights)
        self._step = Tally(steps=weight) if weight else None
        device = self._profile.device
        found.is_simulated = device is not None and _sim.device_count() > 0 and device.type == _sim.device_type()
        if weight:
            self._bytes_before, self._weight_bytes_before = ferry.stats().bytes, self._weight_bytes()
            self._virtual_now = _sim.now() if found.is_simulated else 0
        self._profile.begin_step(weight, found.is_simulated, found.steps <= WARM_UP_STEPS)

    def _collect(self) -> None:
        for tally, times in zip((self._warm_up, self._found.tally), self._profile.take(), strict=True):
            for name in _TIMES:
                tally.times[name] += getattr(times, name)

    def _weight_bytes(self) -> int:
        return sum(streamer.traffic().bytes for streamer in list(self._streamers))

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        found, is_loader = self._found, isinstance(iterator, LoaderIterator)
        if is_loader:
            key = id(dataset := dataset_of(iterator))
            if key not in self._loaders and len(self._loaders) < _MOST_LOADERS:
                is_stream = isinstance(dataset, IterableDataset)
                self._loaders[key] = Loader(workers_of(iterator), keeps_workers(iterator), is_stream, _callers()[0])
            self._loader = self._loaders.get(key, self._loader)
        found.is_prefetched |= not is_loader
        if self._depth > 0 or threading.get_ident() != self._thread:
            return original(iterator)
        begins_epoch = iterator not in self._epochs
        self._epochs.add(iterator)
        self._beat(Beat.BATCH, begins_epoch)
        self._profile.set_in_source(True)
        began = time.perf_counter()
        try:
            self._depth += 1
            batch = original(iterator)
        except StopIteration:  # what follows an epoch is no step
            self._profile.end_step(False)
            self._epochs.discard(iterator)  # persistent workers use it again
            self._step = None
            found.steps -= 1
            raise
        finally:
            self._depth -= 1
        self._profile.set_in_source(False)
        seconds = time.perf_counter() - began
        if self._step is not None:
            self._step.in_source = seconds
        if self._loader is not None:
            self._loader.batches += 1
            self._loader.seconds += seconds * (found.steps > WARM_UP_STEPS)
            self._loader.first_seconds += seconds * (found.steps > WARM_UP_STEPS and begins_epoch)
        if found.steps <= WARM_UP_STEPS:
            self._note_batch(batch)
        return batch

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
            self._weight_bytes_before += streamer.traffic().bytes
            self._streamers.add(streamer)
        self._found.is_offloaded = True
        self._beat(Beat.FORWARD)
        return original(call, *args)

    def _timed(self, loads: Callable[..., Any]) -> Callable[..., Any]:
        def timed_loads(*args: Any, **kwargs: Any) -> Any:
            """A batch from a worker is unpickled by the loop's thread, or by the loader's pin thread."""
            began = time.perf_counter()
            try:
                return loads(*args, **kwargs)
            finally:
                if (step := self._step) is not None:
                    step.unpickling += time.perf_counter() - began

        return timed_loads

    def _synchronize(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return original(*args, **kwargs)
        self._profile.set_in_source(self._depth > 0)  # the mark for what is queued
        began = time.perf_counter()
        result = original(*args, **kwargs)
        self._note_wait(time.perf_counter() - began, False)
        return result

    @_uncompiled
    def _note_wait(self, seconds: float, is_upload: bool) -> None:
        if self._step is None and (self._found.beat or 0) > Beat.RESULT:
            return
        if self._found.is_simulated:
            before, self._virtual_now = self._virtual_now, _sim.now()
            seconds = max(self._virtual_now - before, 0) / 1e3
        line = _callers()
        if self._step is not None and (line in self._step.waits or len(self._step.waits) < _MOST_LINES):
            self._step.waits[line][0] += 1
            self._step.waits[line][1] += seconds
        if not is_upload and (self._found.beat or 0) <= Beat.RESULT:
            self._note_result(line)

    def _note_result(self, line: Line) -> None:
        """Without a better sign of steps, they end at the first line that reads a result twice."""
        if self._found.beat is None and line not in self._results:
            self._results.add(line)
        elif self._found.beat is None or line == self._first_result:
            self._first_result = line
            self._beat(Beat.RESULT)
