"""The arguments of `bench`, and the run over its workloads."""

import argparse
import gc
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from torchferry._tools.bench import peers, table, verdict
from torchferry._tools.bench.batches import BATCHES
from torchferry._tools.bench.contest import Contest, Request
from torchferry._tools.bench.machine import DeviceError, Machine, Unavailable, open_machine
from torchferry._tools.bench.measure import first_line, hold
from torchferry._tools.bench.results import Report
from torchferry._tools.bench.workloads import (
    activations,
    checker,
    disk,
    experts,
    image_job,
    language,
    loaders,
    loop,
    moves,
    offloaded,
    profiled,
    resnet,
    training,
)

Workloads = dict[str, Callable[[Request], Iterator[Contest]]]

BY_DEFAULT: Workloads = {
    **dict.fromkeys(loaders.LOADERS, loaders.contests),
    **dict.fromkeys(BATCHES, moves.contests),
    "prefetch": loop.contests,
    "offload": offloaded.contests,
}
# Their time is mostly the device's own work, so on the stand-in they are timed by the virtual clock.
COMPUTING: Workloads = {
    "resnet": resnet.contests,
    "generate": language.generation,
    "experts": experts.contests,
    "lora": language.fine_tuning,
    "overlap": offloaded.overlap,
    "training": training.contests,
    "activations": activations.contests,
}
ON_REQUEST: Workloads = {
    **COMPUTING,
    "image-job": image_job.contests,
    "profile": profiled.contests,
    "disk": disk.contests,
    "freed": moves.freed,
    "in-place": moves.in_place,
    "scaling": moves.scaling,
    "checker": checker.contests,
}
WORKLOADS = BY_DEFAULT | ON_REQUEST


def _workload(name: str) -> str:
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    return name


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    choices = f"by default all of: {', '.join(BY_DEFAULT)}; only if named: {', '.join(ON_REQUEST)}"
    parser.add_argument("workloads", nargs="*", type=_workload, metavar="WORKLOAD", help=choices)
    parser.add_argument("--device", help="by default the machine's accelerator, or sim if it has none")
    parser.add_argument("--json", action="store_true", help="print JSON, with times in seconds, instead of a table")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the JSON so far to FILE after each result")
    parser.add_argument("--quick", action="store_true", help="use small batches and few rounds, to see that it works")
    parser.add_argument("--script", type=Path, metavar="FILE", help="the program that the workload `checker` times")
    parser.add_argument(
        "--model", metavar="NAME", help="a chat model for the workload `experts`; by default a random one"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    """The status is 1 if the report lists a problem, and 2 if the run cannot start."""
    try:
        machine = open_machine(options.device)
        report: Report = {
            "machine": machine.header(),
            "quick": options.quick,
            "compared_by": machine.compared_by,
            "peers": peers.versions(),
            "results": [],
            "problems": [],
        }
        _save(report, options.save)
    except (DeviceError, OSError) as error:
        _complain(str(error))
        return 2
    if not options.json:
        print(table.heading(report), flush=True)

    for workload in dict.fromkeys(options.workloads or BY_DEFAULT):
        try:
            _measure(workload, machine, options, report)
        except Unavailable as need:
            if options.workloads:
                report["problems"].append(f"{workload} needs {need}")
            else:
                _complain(f"{workload} is left out, because it needs {need}.")
        except Exception as error:  # so that it does not cost the figures of the other workloads
            traceback.print_exc()
            report["problems"].append(f"{workload} failed: {first_line(error)}")
        _save(report, options.save)

    if options.json:
        print(json.dumps(report, indent=1))
    for problem in report["problems"]:
        _complain(problem)
    return int(bool(report["problems"]))


def _measure(workload: str, machine: Machine, options: argparse.Namespace, report: Report) -> None:
    if workload in COMPUTING:
        machine = machine.computing()
    seconds, fewest_rounds = (0.0, 2) if options.quick else (1.0, 7)
    for contest in WORKLOADS[workload](Request(workload, machine, options.quick, options.script, options.model)):
        result = hold(contest, machine, seconds=seconds, fewest_rounds=fewest_rounds)
        contest.contenders.clear()  # which frees their memory and ends their workers before the next contest
        if contest.measures_memory:
            gc.collect()
        targets = () if options.quick or machine.kind == "real" else contest.targets
        problems = [*verdict.faults(result), *verdict.misses(result, targets)]
        report["results"].append(result)
        report["problems"] += [f"{table.label(result)}: {problem}" for problem in problems]
        _save(report, options.save)
        if not options.json:
            print(f"\n{table.section(result, machine.kind)}", flush=True)


def _save(report: Report, path: Path | None) -> None:
    """Replaces the file in one step, so that a run which is killed leaves a whole report."""
    if path is None:
        return
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1))
    partial.replace(path)


def _complain(message: str) -> None:
    print(f"torchferry bench: {message}", file=sys.stderr)
