"""Draws the same steps of two runs, one above the other, from the files that `trace` writes.

python benchmarks/timeline.py before.json after.json docs/timeline.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROWS = {"host waits": "#d55e00", "copies": "#e69f00", "kernels": "#1f5fa8"}
FIRST_STEP, STEPS = 10, 3


def draw(axes: Axes, path: Path, title: str) -> None:
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    rows = {"wait": "host waits", "upload": "copies", "download": "copies"}
    kernels = [event for event in events if event["name"] not in rows]
    # A kernel that runs once per step marks the steps.
    marks = [event["ts"] for event in kernels if "mse_loss_backward" in event["name"]]
    start, end = marks[FIRST_STEP], marks[FIRST_STEP + STEPS]
    for position, (row, colour) in enumerate(ROWS.items()):
        own = (event for event in events if rows.get(event["name"], "kernels") == row and start <= event["ts"] < end)
        bars = [((event["ts"] - start) / 1e3, event["dur"] / 1e3) for event in own]
        axes.broken_barh(bars, (position - 0.35, 0.7), facecolor=colour, edgecolor="white", linewidth=0.2)
    axes.set_yticks(range(len(ROWS)), list(ROWS))
    axes.set_ylim(len(ROWS) - 0.5, -0.5)
    axes.set_title(f"{title}: {STEPS} steps in {(end - start) / 1e3:.2f} ms", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("before", "after", "picture"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torchferry"})
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    draw(upper, options.before, "Before")
    draw(lower, options.after, "After")
    lower.set_xlabel("Modelled milliseconds on the simulator, without the host's own work. Not a GPU's time.")
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
