"""The summary, by source line, of copies that would be slow on a real device."""

import dataclasses
from collections.abc import Iterable, Sequence

from torchferry import _sim
from torchferry.sim._frames import Frame, library_frame, stack_of, user_frame

# In the order of SlowKind in src/sim/checker/watch.h.
_KINDS = {
    "blocking-copy": "Blocking copies: the host waits for all that is queued on the stream",
    "pageable-copy": "Pageable copies: the driver stages them, and they overlap little",
    "small-copies": "Runs of small copies: each pays the fixed cost of a copy",
    "unused-context": "Contexts on devices that ran nothing: each takes device memory",
}
_LINES_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class Slow:
    """What one source line did of one kind. `device` is set for an unused context."""

    kind: str
    frame: Frame | None
    count: int
    bytes: int
    device: int | None
    library_frame: Frame | None = None  # the line that made the copy, if `frame` called a library

    def __str__(self) -> str:
        copies = "copy" if self.count == 1 else "copies"
        amount = (
            f"{self.count:>8,} {copies:<6} {self.bytes:>14,} bytes"
            if self.device is None
            else f"{_sim.device_type()}:{self.device}"
        )
        inner = f"\n{'':{len(amount) + 6}}at {self.library_frame}" if self.library_frame else ""
        return f"{amount}  {self.frame or 'a thread with no Python frames'}{inner}"


def to_slow(tally: _sim.Slow) -> Slow:
    device = None if tally.device < 0 else tally.device
    stack = stack_of(tally.site)
    return Slow(list(_KINDS)[tally.kind], user_frame(stack), tally.count, tally.bytes, device, library_frame(stack))


def by_line(tallies: Iterable[Slow]) -> list[Slow]:
    """Adds up the tallies of each line of the user's code and of a library's. The most frequent comes first."""
    totals: dict[Slow, tuple[int, int]] = {}
    for tally in tallies:
        key = dataclasses.replace(tally, count=0, bytes=0)
        count, nbytes = totals.get(key, (0, 0))
        totals[key] = (count + tally.count, nbytes + tally.bytes)
    found = [dataclasses.replace(key, count=count, bytes=nbytes) for key, (count, nbytes) in totals.items()]
    return sorted((slow for slow in found if slow.count > 0), key=lambda slow: -slow.count)


def describe_slow(found: Sequence[Slow]) -> list[str]:
    """A paragraph for each kind that was found."""
    paragraphs = []
    for kind, title in _KINDS.items():
        rows = [f"  {slow}" for slow in found if slow.kind == kind]
        if len(rows) > _LINES_SHOWN:
            rows[_LINES_SHOWN:] = [f"  and {len(rows) - _LINES_SHOWN} more lines"]
        if rows:
            paragraphs.append("\n".join([title, *rows]))
    return paragraphs
