"""Decides whether a result passes."""

from collections.abc import Iterator

from torchferry._tools.bench.contest import Target
from torchferry._tools.bench.results import Result


def faults(result: Result) -> Iterator[str]:
    """A peer that is wrong or fails only drops out of the comparison, as long as another is left."""
    bad = [row for row in result["rows"] if row["values"] in ("wrong", "failed")]
    for row in bad:
        if row["role"] == "torchferry":
            yield f"{row['name']} failed: {row['error']}" if row["error"] else f"{row['name']} gave wrong values"
    peers = [row for row in result["rows"] if row["role"] == "peer"]
    if peers and all(row in bad for row in peers):
        yield "every peer failed or gave wrong values, so nothing was compared"


def misses(result: Result, targets: tuple[Target, ...]) -> Iterator[str]:
    rows = {row["name"]: row for row in result["rows"]}

    def figure(name: str, target: Target) -> float | None:
        if target.of == "memory":
            return rows[name]["peak_bytes"]
        spread = rows[name][result["compared_by"]]
        return spread["median"] if spread else None

    for target in targets:
        own = figure(target.contender, target)
        most = max(figure(name, target) or 0 for name in target.others)
        others = " or ".join(target.others)
        if own is None or not most:
            yield f"the {target.of} of {target.contender} could not be compared with that of {others}"
        elif own > target.ratio * most:
            yield f"{target.contender} took {own / most:.2f} times the {target.of} of {others}, above {target.ratio}"
