"""What a session learns about a program."""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchferry import _C
from torchferry.sim._frames import Frame

_MOST_LINES = 1000
Line = tuple[Frame | None, Frame | None]  # the user's, and a library's beneath it


class Beat(enum.IntEnum):
    """What ends a step. The highest that the running loop has is used."""

    RESULT = 1
    FORWARD = 2
    OPTIMIZER = 3
    BATCH = 4


class Counts(NamedTuple):
    """What is counted in every step."""

    steps: int = 0
    in_source: float = 0  # seconds of the host
    unpickling: float = 0
    engine_bytes: int = 0
    weight_bytes: int = 0


@dataclass
class Waits:
    """The waits for the device in so many steps."""

    steps: int = 0
    for_results: int = 0
    by_line: dict[Line, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0, 0.0]))  # count and seconds

    def note(self, line: Line, count: float, seconds: float) -> None:
        if line in self.by_line or len(self.by_line) < _MOST_LINES:
            self.by_line[line][0] += count
            self.by_line[line][1] += seconds

    def add(self, step: "Waits", weight: int) -> None:
        self.steps += step.steps * weight
        self.for_results += step.for_results * weight
        for line, (count, seconds) in step.by_line.items():
            self.note(line, count * weight, seconds * weight)


@dataclass
class Tally:
    """Sums over some steps. Each member knows over how many."""

    times: _C.StepTimes | None = None  # once the session is closed
    counts: Counts = field(default_factory=Counts)
    waits: Waits = field(default_factory=Waits)
    observed_steps: int = 0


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
    beats: Counter[Beat] = field(default_factory=Counter)  # how many steps each has begun
    device: torch.device | None = None
    is_simulated: bool = False
    loader: Loader | None = None  # that the loop has waited for the longest
    is_prefetched: bool = False
    runs_ahead: bool = False
    has_hand_off: bool = False
    is_offloaded: bool = False
    iterated_by: frozenset[str] = frozenset()  # the packages on the stack when the loader is asked for a batch
    batch_bytes: int = 0
    float_bytes: int = 0  # of those, in 32 bits or more
    image_bytes_saved: int = 0  # if its floating-point images were uint8
