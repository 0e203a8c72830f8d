"""What a profile says, as data and as text."""

from typing import TypedDict

from torchferry._tools.profile.advice import Advice, Times, advise
from torchferry._tools.profile.session import Beat, Findings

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
    tally = found.tally
    if found.beat is None or not (steps := tally.times["steps"]) or not tally.steps:
        return None
    per_step = {name: total / steps for name, total in tally.times.items()}
    # Workers pickle while the loop unpickles, so the loop's share stands for the whole hand-off.
    handed = per_step["source"] * min(tally.unpickling / tally.in_source, 1) if tally.in_source else 0
    seconds = {
        "loading": per_step["source"] - handed,
        "hand-off": handed,
        "copies": per_step["copies"] + per_step["weights"],
        "compute": per_step["compute"],
        "host": per_step["host"],
    }
    waits: list[Wait] = [
        {
            "line": str(own) if own else None,
            "library_line": str(library) if library else None,
            "count": count / tally.steps,
            "seconds": waited / tally.steps,
        }
        for (own, library), (count, waited) in sorted(tally.waits.items(), key=lambda item: item[1][::-1], reverse=True)
    ]
    offload: Offload = {
        "bytes": tally.weight_bytes / tally.steps,
        "seconds_waited": per_step["weights"],
        "bound_by": "link" if per_step["weights"] > 0.1 * per_step["compute"] else "compute",
    }
    return {
        "rank": found.rank,
        "device": str(found.device),
        "simulated": found.is_simulated,
        "step": _STEPS[found.beat],
        "steps": found.steps,
        "measured_steps": found.measured_steps,
        "seconds": seconds,
        "bound_by": max(seconds, key=seconds.__getitem__),
        "bytes": per_step["plain_bytes"] + tally.engine_bytes / tally.steps,
        "advice": advise(found, seconds, per_step["weights"], waits[0]["line"] if waits else None),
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
        lines += [f"    {advice['line']}", f"That could save up to {_time(saved)} per step, or {saved / total:.0%}."]
    return "\n".join(lines)


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


def _size(nbytes: float) -> str:
    return f"{nbytes / 2**10:,.1f} KiB" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"
