"""What a profile says, as data and as text."""

import textwrap
from typing import TypedDict

from torchferry._tools.profile.advice import Advice, Times, advise
from torchferry._tools.profile.findings import Beat, Findings

_LINES_SHOWN, _BAR = 5, 30
_STEPS = {
    Beat.BATCH: "batch",
    Beat.OPTIMIZER: "step of the optimizer",
    Beat.FORWARD: "forward of the offloaded model",
    Beat.RESULT: "result that the host reads",
}
_SIMULATED = (
    "The device is SIMULATED. Copies and compute are in its virtual clock's time, which is not a GPU's. They are\n"
    "added to the host's real time outside operators, as if nothing overlapped."
)


class Wait(TypedDict):
    line: str | None
    library_line: str | None
    count: float
    seconds: float


class Offload(TypedDict):
    bytes: float
    seconds_waited: float
    bound_by: str


class Report(TypedDict):
    """All amounts are per step."""

    rank: str | None
    device: str
    simulated: bool
    step: str
    steps: int
    measured_steps: int
    seconds: Times
    bound_by: str
    bytes: float
    advice: Advice
    waits: list[Wait]
    offload: Offload | None


def make_report(found: Findings) -> Report | None:
    times, counts, sampled = found.tally.times, found.tally.counts, found.tally.waits
    if times is None or not (times.steps and counts.steps and sampled.steps):
        return None
    # Workers pickle while the loop unpickles, so the loop's share stands for the whole hand-off.
    handed = times.source * min(counts.unpickling / counts.in_source, 1) if counts.in_source else 0
    totals = {
        "loading": times.source - handed,
        "hand-off": handed,
        "copies": times.uploads + times.plain_uploads + times.downloads + times.between_devices + times.weights,
        "compute": times.compute,
        "host": times.host,
    }
    seconds = {name: total / times.steps for name, total in totals.items()}
    longest_first = sorted(sampled.by_line.items(), key=lambda item: item[1][::-1], reverse=True)
    waits: list[Wait] = [
        {
            "line": str(own) if own else None,
            "library_line": str(library) if library else None,
            "count": count / sampled.steps,
            "seconds": waited / sampled.steps,
        }
        for (own, library), (count, waited) in longest_first
    ]
    offload: Offload = {
        "bytes": counts.weight_bytes / counts.steps,
        "seconds_waited": times.weights / times.steps,
        "bound_by": "link" if times.weights > 0.1 * times.compute else "compute",
    }
    return {
        "rank": found.rank,
        "device": str(found.device),
        "simulated": found.is_simulated,
        "step": _STEPS[found.beats.most_common(1)[0][0]],
        "steps": found.beats.total(),
        "measured_steps": found.tally.observed_steps,
        "seconds": seconds,
        "bound_by": max(seconds, key=seconds.__getitem__),
        "bytes": times.plain_bytes / times.steps + counts.engine_bytes / counts.steps,
        "advice": advise(found, times, seconds, waits[0]["line"] if waits else None),
        "waits": waits,
        "offload": offload if found.is_offloaded else None,
    }


def describe(report: Report) -> str:
    total = sum(report["seconds"].values()) or 1e-12
    rank = f", rank {report['rank']}" if report["rank"] else ""
    lines = [
        f"torchferry profile: {report['device']}{rank}, {report['measured_steps']} of {report['steps']} steps measured",
        *([_SIMULATED] if report["simulated"] else []),
        "",
        f"Per {report['step']}: {_time(total)}, and {_size(report['bytes'])} copied. Bound by {report['bound_by']}.",
        *(
            f"  {name:9}{_time(seconds):>11} {seconds / total:4.0%}  {'#' * round(_BAR * seconds / total)}".rstrip()
            for name, seconds in report["seconds"].items()
        ),
    ]
    if offload := report["offload"]:
        waited, bound = _time(offload["seconds_waited"]), "the link" if offload["bound_by"] == "link" else "compute"
        lines += [
            "",
            f"The offloaded model moves {_size(offload['bytes'])} and waits {waited} for it: {bound} bounds it.",
        ]
    if waits := report["waits"]:
        lines += ["", "Lines that wait for the device, per step:"]
        for wait in waits[:_LINES_SHOWN]:
            places = [place for place in (wait["line"], wait["library_line"]) if place] or ["autograd's thread"]
            lines.append(f"  {wait['count']:7.3g}x {_time(wait['seconds']):>11}  " + f"\n{'':26}at ".join(places))
        lines += [f"  and {len(waits) - _LINES_SHOWN} more lines"] * (len(waits) > _LINES_SHOWN)
    advice = report["advice"]
    lines += ["", advice["text"]]
    if advice["line"]:
        saved = advice["seconds_saved"]
        lines.append(textwrap.indent(advice["line"], "    "))
        lines.append(f"That could save up to {_time(saved)} per step, or {saved / total:.0%}.")
    return "\n".join(lines)


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _size(nbytes: float) -> str:
    return f"{nbytes / 2**10:,.1f} KiB" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"
