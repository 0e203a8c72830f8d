"""What the checker says about a race."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from torchferry import _sim
from torchferry.sim._frames import Frame, Stack, describe, stack_of, user_frame

# In the order of RaceKind in src/sim/checker/watch.h.
_KINDS = {
    "early-read": "the host read a download that is not known to be complete",
    "early-write": "the host wrote to pinned memory that a copy may still be using",
    "missing-wait": "two streams used the same memory with no wait between them",
    "early-reuse": "memory was reused while another stream may still be using it",
}


@dataclasses.dataclass(frozen=True)
class Access:
    """One side of a race. `stack` runs from the outermost frame in."""

    description: str
    stack: Stack

    @property
    def frame(self) -> Frame | None:
        """The innermost frame in the user's own code."""
        return user_frame(self.stack)


@dataclasses.dataclass(frozen=True)
class Race:
    """Two unordered accesses, seen `count` times. `shape` and `dtype` describe the tensor of the earlier, `first`."""

    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    first: Access
    second: Access
    fix: str
    count: int

    def __str__(self) -> str:
        times = f", {self.count} times" if self.count > 1 else ""
        lines = [f"{self.kind}: {_KINDS[self.kind]}", f"  tensor: shape {self.shape}, {self.dtype}{times}"]
        for label, access in (("first", self.first), ("then", self.second)):
            lines += [f"  {label}: {access.description}", *(f"    {text}" for text in describe(access.stack))]
        return "\n".join([*lines, f"  fix: {self.fix}"])


class RaceError(RuntimeError):
    """Raised at the end of a `check()` block in which there were `races`."""

    def __init__(self, races: Sequence[Race]) -> None:
        super().__init__(races)
        self.races = list(races)

    def __str__(self) -> str:
        return describe_races(self.races)


def describe_races(races: Sequence[Race]) -> str:
    return "\n\n".join([f"{len(races) or 'No'} transfer race{'' if len(races) == 1 else 's'} found", *map(str, races)])


def stream_name(stream: int) -> str:
    return f"stream {stream}" if stream else "the default stream"


def _access(accessor: _sim.Accessor) -> Access:
    action = "a write" if accessor.writes else "a read"
    if not accessor.name:
        return Access(f"{action} by the host", stack_of(accessor.site))
    name = accessor.name if "::" in accessor.name else f"the {accessor.name}"
    where = f"{stream_name(accessor.stream)} of sim:{accessor.device}"
    return Access(f"{action} by {name} on {where}", stack_of(accessor.site))


def _fix(kind: str, race: _sim.Race) -> str:
    if kind == "early-write" and not race.first.writes:
        return "record an event after the copy and synchronize it before refilling the buffer, or use ferry.to"
    if kind in ("early-read", "early-write"):
        return "synchronize the copy's stream, or an event recorded after it, before using the result, or use ferry.to"
    if kind == "missing-wait":
        return "call second_stream.wait_stream(first_stream), or wait_event, between the two"
    if race.first_on_other_stream:
        return "call tensor.record_stream(first_stream) before the last reference to the first tensor goes"
    return "allocate the second tensor on the stream that writes it, or have that stream wait for the first one"


def to_race(race: _sim.Race) -> Race:
    kind = list(_KINDS)[race.kind]
    first, second = _access(race.first), _access(race.second)
    return Race(kind, tuple(race.shape), getattr(torch, race.dtype), first, second, _fix(kind, race), race.count)
