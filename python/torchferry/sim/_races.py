"""What the checker says about a race."""

from __future__ import annotations

import dataclasses
import os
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
_PAIRS_SHOWN = 5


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
    _cause: object = dataclasses.field(default_factory=object, repr=False, compare=False)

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


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def _lines(race: Race) -> tuple[tuple[str, int] | None, ...]:
    """The two lines of the user's code. Processes may spell one file's path differently."""
    frames = (race.first.frame, race.second.frame)
    return tuple((os.path.abspath(frame.file), frame.line) if frame else None for frame in frames)


def _by_cause(races: Sequence[Race]) -> list[list[Race]]:
    """Groups the races that one wait would prevent, and those between the same two lines of the user's code."""
    groups: list[list[Race]] = []
    known: dict[object, list[Race]] = {}
    for race in races:
        keys = (race._cause, (race.kind, _lines(race)))
        group = next((known[key] for key in keys if key in known), None)
        if group is None:
            groups.append(group := [])
        group.append(race)
        for key in keys:
            known.setdefault(key, group)
    return groups


def _describe_group(group: Sequence[Race]) -> str:
    """The first race in full, and the other lines that have the same cause."""
    shown = dataclasses.replace(group[0], count=sum(race.count for race in group))
    pairs = list({_lines(race): (race.first.frame, race.second.frame) for race in group}.values())[1:]
    lines = [f"    {first or 'native code'}, then {second or 'native code'}" for first, second in pairs[:_PAIRS_SHOWN]]
    if len(pairs) > _PAIRS_SHOWN:
        lines.append(f"    and {len(pairs) - _PAIRS_SHOWN} more")
    return "\n".join([str(shown), *(["  same cause:", *lines] if lines else [])])


def describe_races(races: Sequence[Race]) -> str:
    groups = _by_cause(races)
    title = f"{counted(len(groups), 'transfer race') if groups else 'No transfer races'} found"
    return "\n\n".join([title, *map(_describe_group, groups)])


def stream_name(stream: int) -> str:
    return f"stream {stream}" if stream else "the default stream"


def _access(accessor: _sim.Accessor) -> Access:
    action = "a write" if accessor.writes else "a read"
    if not accessor.name:
        return Access(f"{action} by the host", stack_of(accessor.site))
    name = accessor.name if "::" in accessor.name else f"the {accessor.name}"
    where = f"{stream_name(accessor.stream)} of {_sim.device_type()}:{accessor.device}"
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
    dtype, cause = getattr(torch, race.dtype), (os.getpid(), race.cause)
    return Race(kind, tuple(race.shape), dtype, first, second, _fix(kind, race), race.count, cause)
