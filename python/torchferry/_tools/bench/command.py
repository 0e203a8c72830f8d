"""The arguments of `bench`, and the run over its workloads."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator

from torchferry._tools.bench import peers, table
from torchferry._tools.bench.batches import BATCHES
from torchferry._tools.bench.contest import Contest, hold
from torchferry._tools.bench.machine import DeviceError, Machine, open_machine
from torchferry._tools.bench.results import Report
from torchferry._tools.bench.workloads import loaders, loop, moves, offloaded

WORKLOADS: dict[str, Callable[[str, Machine, bool], Iterator[Contest]]] = {
    **dict.fromkeys(loaders.LOADERS, loaders.contests),
    **dict.fromkeys(BATCHES, moves.contests),
    "prefetch": loop.contests,
    "offload": offloaded.contests,
}


def _workload(name: str) -> str:
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    return name


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads", nargs="*", type=_workload, metavar="WORKLOAD", help=f"by default all of: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--device", help="by default the machine's accelerator, or sim if it has none")
    parser.add_argument("--json", action="store_true", help="print JSON, with times in seconds, instead of a table")
    parser.add_argument("--quick", action="store_true", help="use small batches and few rounds, to see that it works")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    """The status is 1 if a result of torchferry's was wrong. A peer's only keeps it out of the comparison."""
    try:
        machine = open_machine(options.device)
    except DeviceError as error:
        print(f"torchferry bench: {error}", file=sys.stderr)
        return 2
    report: Report = {
        "machine": machine.header(),
        "quick": options.quick,
        "compared_by": machine.compared_by,
        "peers": peers.versions(),
        "results": [],
    }
    if not options.json:
        print(table.heading(report), flush=True)

    seconds, fewest_rounds = (0.0, 2) if options.quick else (1.0, 7)
    for workload in dict.fromkeys(options.workloads or WORKLOADS):
        for contest in WORKLOADS[workload](workload, machine, options.quick):
            report["results"].append(hold(contest, machine, seconds=seconds, fewest_rounds=fewest_rounds))
            if not options.json:
                print(f"\n{table.section(report['results'][-1], machine.kind)}", flush=True)

    if options.json:
        print(json.dumps(report, indent=1))
    own_rows = [row for result in report["results"] for row in result["rows"] if row["role"] == "torchferry"]
    return int(any(row["values"] in ("wrong", "failed") for row in own_rows))
