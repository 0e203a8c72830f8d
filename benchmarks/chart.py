"""Draws torchferry's speed-up over the fastest peer on each workload, from the benchmark's JSON.

python -m torchferry bench --json > bench.json
python benchmarks/chart.py bench.json docs/performance.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

SERIES = {
    "torchferry": ("default", "#1f5fa8"),
    "torchferry packed": ("packed=True", "#e69f00"),
    "torchferry pinned": ("pin_memory=True", "#009e73"),
}
SUBTITLES = {
    "real": "Time until the data has arrived, on {device_name}",
    "simulated": "Modelled time on the simulator. Not a GPU's time.",
    "stand-in": "Host time on a stand-in CUDA runtime, not a GPU's time.\n"
    "Nothing overlaps there, and a download into pinned memory costs only its calls.",
}
BAR_HEIGHT = 0.29

Speedups = dict[str, dict[str, float]]  # by workload, then by contender


def read(path: Path) -> tuple[str, Speedups]:
    """The subtitle, which says what kind of time this is, and the speed-ups."""
    report = json.loads(path.read_text())
    machine = report["machine"]
    subtitle = f"{SUBTITLES[machine['kind']].format(**machine)}\n{machine['cpu']}, torch {machine['torch']}"
    speedups = {
        ", ".join(filter(None, (result["workload"], result["direction"], result.get("case")))): {
            row["name"]: row["speedup"] for row in result["rows"] if row["name"] in SERIES and row["speedup"]
        }
        for result in sorted(report["results"], key=lambda result: result["direction"] == "down")
    }
    return subtitle + (". A quick run." if report["quick"] else ""), speedups


def draw_bars(axes: Axes, speedups: Speedups) -> None:
    """On a logarithmic axis and from 1, so that twice as fast is as long as twice as slow."""
    for position, ratios in enumerate(speedups.values()):
        for index, (name, ratio) in enumerate(ratios.items()):
            middle = position + (index - (len(ratios) - 1) / 2) * BAR_HEIGHT
            axes.barh(middle, ratio - 1, BAR_HEIGHT * 0.92, left=1, color=SERIES[name][1], label=SERIES[name][0])
            offset, side = (3, "left") if ratio >= 1 else (-3, "right")
            label = f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}"
            axes.annotate(label, (ratio, middle), (offset, 0), textcoords="offset points", ha=side, va="center", size=8)


def draw(subtitle: str, speedups: Speedups) -> Figure:
    figure = Figure(figsize=(7.5, 1.9 + 0.45 * len(speedups)), layout="constrained")
    figure.suptitle("Speed-up of torchferry over the fastest peer", weight="bold")
    axes = figure.subplots()
    axes.set_title(subtitle, size=8.5, color="#444444")
    draw_bars(axes, speedups)

    every = [1.0, *(ratio for ratios in speedups.values() for ratio in ratios.values())]
    axes.set_xscale("log")
    span = max(every) / min(every)
    room_for_labels = 1.1 * span**0.1
    axes.set_xlim(min(every) / room_for_labels, max(every) * room_for_labels)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 500 else (1,)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}\N{MULTIPLICATION SIGN}"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="#e2e2e2")
    axes.set_axisbelow(True)
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.set_ylim(len(speedups) - 0.4, -0.6)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="the output of `python -m torchferry bench --json`")
    parser.add_argument("chart", type=Path, help="a .svg or .png file")
    options = parser.parse_args()
    if options.chart.suffix not in (".svg", ".png"):
        parser.error(f"the chart must be a .svg or .png file, but is {options.chart}")
    try:
        subtitle, speedups = read(options.report)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.report} is not a report of the benchmark: {error!r}")
    # Without a date and with a fixed salt, the same report gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": "torchferry", "svg.fonttype": "none"}):
        draw(subtitle, speedups).savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
