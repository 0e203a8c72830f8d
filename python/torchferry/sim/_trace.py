"""The streams' timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchferry import _sim
from torchferry.sim._frames import stack_of, user_frame
from torchferry.sim._races import stream_name


class Bar(NamedTuple):
    """An operation on a stream, or a host thread's wait if `device` is -1. Times are in milliseconds."""

    pid: int
    device: int
    lane: int
    name: str
    start: float
    end: float
    bytes: int
    line: str


def to_bar(span: _sim.Span) -> Bar:
    line = str(user_frame(stack_of(span.site)) or "")
    return Bar(os.getpid(), span.device, span.lane, span.name, span.start, span.end, span.bytes, line)


def to_trace(timeline: Sequence[Bar]) -> dict[str, Any]:
    """The format's processes are our devices and the host, and its threads are their streams and the host's threads."""
    lanes = sorted({bar[:3] for bar in timeline})
    groups = list(dict.fromkeys(lane[:2] for lane in lanes))
    # Perfetto keeps 0 for the idle process, and wants thread ids to differ between processes.
    ids = {lane: {"pid": groups.index(lane[:2]) + 1, "tid": 1000 + number} for number, lane in enumerate(lanes)}
    events: list[dict[str, Any]] = []
    for (pid, device, lane), where in ids.items():
        process, thread = (
            ("host", f"thread {lane}") if device < 0 else (f"{_sim.device_type()}:{device}", stream_name(lane))
        )
        process += "" if pid == os.getpid() else f" of process {pid}"
        events.append({"ph": "M", "name": "process_name", **where, "args": {"name": process}})
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": thread}})
    for bar in timeline:
        details = {"bytes": bar.bytes, "line": bar.line}
        # Both ends are rounded to nanoseconds, so that neighbours meet and do not overlap.
        start, end = round(bar.start * 1e6), round(bar.end * 1e6)
        events.append(
            {
                "ph": "X",
                "name": bar.name,
                **ids[bar[:3]],
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "args": {key: value for key, value in details.items() if value},
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"clock": "virtual, not a GPU's"}}
