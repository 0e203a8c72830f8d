"""What a workload is asked for, and what it sets up: contests between ways of doing the same thing."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from torchferry._tools.bench.batches import leaves
from torchferry._tools.bench.machine import Machine, Unavailable
from torchferry._tools.bench.results import Calls, Metric, Role, Values

Run = Callable[[], Any]


@dataclass(frozen=True)
class Request:
    workload: str
    machine: Machine
    quick: bool
    script: Path | None = None
    model: str | None = None

    @property
    def is_full_size(self) -> bool:
        """Whether to compute at a GPU's sizes. The simulator would do that work on the CPU."""
        return self.machine.kind == "real" and not self.quick


@dataclass
class Contender:
    name: str
    role: Role
    run: Run
    batches_per_run: int = 1
    """Times and counts are reported per batch."""
    held_bytes: int = 0
    """The device memory that it keeps between runs."""
    values: Values = "unchecked"
    leaves_pinned: bool = False
    error: str | None = None
    calls: Calls | None = None
    peak_bytes: int | None = None
    samples: dict[Metric, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """A contender may take at most `ratio` times the most that any of `others` takes."""

    contender: str
    ratio: float
    others: tuple[str, ...]
    of: Literal["time", "memory"] = "time"


@dataclass
class Contest:
    workload: str
    direction: Literal["up", "down"]
    description: str
    nbytes: int
    contenders: list[Contender]
    expect: Callable[[], list[torch.Tensor]] | None
    """Returns the tensors that the next run must give. It may change the sources, so that stale memory cannot pass."""
    case: str = ""
    tolerance: float = 0
    """For computed results: the norm of the error, as a share of the norm of the expected tensor."""
    targets: tuple[Target, ...] = ()
    """They are set for the simulator and the stand-in, so a GPU's run is not held to them."""
    measures_the_host: bool = False
    """Whether to rank by elapsed time on the simulator too, whose model leaves the host's work out."""
    measures_memory: bool = False
    frees_results: bool = False
    """Whether a sample is several runs back to back, with the freeing of their results."""
    has_long_runs: bool = False
    """Whether a run is so long that it needs no other before it to warm the processor's caches."""
    in_other_processes: bool = False
    """If so, this process's virtual clock and counters see nothing of a run."""


def pinned_copy(machine: Machine, nbytes: int, direction: str) -> Contender:
    """The fastest that a transfer can be: the same bytes in one copy, between buffers that exist already."""
    host = torch.randint(256, (nbytes,), dtype=torch.uint8).pin_memory()
    resident = host.to(machine.device)
    to, source = (resident, host) if direction == "up" else (host, resident)
    return Contender("one pinned copy", "limit", lambda: to.copy_(source, non_blocking=direction == "up"))


def placed(name: str, role: Role, machine: Machine, place: Callable[[], Run]) -> Contender:
    """The contender whose run `place` sets up. If that fails, so does each run, and the other contenders go on."""
    before = machine.allocated_bytes()
    try:
        run = place()
        run()  # some of what it keeps is allocated on first use
    except Exception as error:

        def fail(error: Exception = error) -> None:
            raise error

        return Contender(name, role, fail)
    return Contender(name, role, run, held_bytes=machine.allocated_bytes() - before)


def require(module: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(package or module.partition(".")[0]) from error


def result_of(reference: Contender) -> Callable[[], list[torch.Tensor]]:
    """An `expect` for contenders that must give what `reference` gives."""
    expected = [tensor.cpu() for tensor in leaves(reference.run())]
    return lambda: expected
