"""The streams' timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Sequence
from typing import Any

from torchferry import _sim
from torchferry.sim._frames import stack_of, user_frame
from torchferry.sim._races import stream_name


def to_trace(timeline: Sequence[_sim.Span]) -> dict[str, Any]:
    """Each device is a process and each stream a thread. The host is one more process, and shows its waits."""
    lanes = sorted({(span.device, span.lane) for span in timeline})
    # Perfetto keeps 0 for the idle process, and wants thread ids to differ between processes.
    ids = {lane: {"pid": lane[0] + 2, "tid": 100 + number} for number, lane in enumerate(lanes)}
    events: list[dict[str, Any]] = []
    for (device, lane), where in ids.items():
        process, thread = ("host", f"thread {lane}") if device < 0 else (f"sim:{device}", stream_name(lane))
        events.append({"ph": "M", "name": "process_name", **where, "args": {"name": process}})
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": thread}})
    for span in timeline:
        details = {"bytes": span.bytes, "line": str(user_frame(stack_of(span.site)) or "")}
        # Both ends are rounded to nanoseconds, so that neighbours meet and do not overlap.
        start, end = round(span.start * 1e6), round(span.end * 1e6)
        events.append(
            {
                "ph": "X",
                "name": span.name,
                **ids[span.device, span.lane],
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "args": {key: value for key, value in details.items() if value},
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"clock": "virtual, not a GPU's"}}
