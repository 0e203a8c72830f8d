"""A report as text."""

from torchferry._tools.bench.results import Header, Kind, Metric, Report, Result, Row, Spread

NOTICES: dict[Kind, str] = {
    "real": "The device is real.",
    "simulated": "The device is SIMULATED. Measured times are mostly the simulator's own, and modelled times are\n"
    "its virtual clock's, which leaves out the host's work. Neither is a GPU's.",
    "stand-in": "The device is a STAND-IN for the CUDA runtime. Its work is dropped while timing and driver calls are\n"
    "free, so times are the host's work alone. None is a GPU's.",
}
METRICS: tuple[Metric, ...] = ("returned", "arrived", "modelled")


def describe(machine: Header) -> str:
    return (
        f"{machine['device']}: {machine['device_name']}\n"
        f"{machine['cpu']}, {machine['cores']} cores, {machine['threads']} threads; "
        f"torch {machine['torch']}, Python {machine['python']}\n{NOTICES[machine['kind']]}"
    )


def heading(report: Report) -> str:
    peers = "".join(f", {name} {version}" for name, version in report["peers"].items())
    lines = [
        describe(report["machine"]),
        f"Peers: a non-blocking loop by hand{peers}",
        "Times are medians, with half the interquartile range, until the call has returned or the data has arrived.",
        f"The speed-up is over the fastest peer, in {report['compared_by']} time unless a workload says otherwise.",
    ]
    if report["machine"]["kind"] == "stand-in":
        lines.append("There is no link and no compute, so prefetch and offload show their cost and not their gain.")
        lines.append(
            "All the copying of a download into pinned memory is dropped, so such a download looks nearly free."
        )
        lines.append("A workload that says 'simulated device' keeps its work, and is timed by the virtual clock.")
    if report["quick"]:
        lines.append("This is a quick run, on smaller batches and with too few rounds to quote.")
    return "\n".join(lines)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**10:.1f} KiB" if nbytes < 2**20 else f"{nbytes / 2**20:.1f} MiB"


def _time(spread: Spread) -> str:
    half_range = (spread["upper_quartile"] - spread["lower_quartile"]) / 2
    return f"{_duration(spread['median'])} +-{half_range / spread['median'] if half_range else 0:4.0%}"


def _cells(row: Row) -> dict[str, str]:
    cells: dict[str, str] = {metric: _time(spread) for metric in METRICS if (spread := row[metric])}
    cells["speed-up"] = f"{row['speedup']:.2f}x" if row["speedup"] else ""
    if calls := row["calls"]:
        cells |= {"copies": str(calls["copies"]), "kernels": str(calls["kernels"]), "waits": str(calls["host_waits"])}
        cells["moved MiB"] = f"{calls['bytes'] / 2**20:.1f}"
    if row["peak_bytes"] is not None:
        cells["peak MiB"] = f"{row['peak_bytes'] / 2**20:.1f}"
    return cells


def _verdict(row: Row) -> str:
    if row["role"] == "limit":
        return "(limit)"
    place = ", left in pinned memory" if row["leaves_pinned"] else ""
    return row["values"] + place + (f" ({row['error']})" if row["error"] else "")


def label(result: Result) -> str:
    return ", ".join(filter(None, (result["workload"], result["direction"], result["case"])))


def section(result: Result, kind: Kind) -> str:
    rows = [(row, _cells(row)) for row in result["rows"]]
    widths = {
        column: 17 if column in METRICS else len(column) + 2 for column in max((cells for _, cells in rows), key=len)
    }

    def line(name: str, cells: dict[str, str], verdict: str) -> str:
        figures = "".join(cells.get(column, "").rjust(width) for column, width in widths.items())
        return f"  {name:18}{figures}  {verdict}"

    size = f", {_size(result['bytes'])}" if result["bytes"] else ""
    title = f"{label(result)} ({kind} device): {result['description']}{size}, {result['rounds']} rounds"
    lines = [line(row["name"], cells, _verdict(row)) for row, cells in rows]
    return "\n".join([title, line("", {column: column for column in widths}, "values"), *lines])
