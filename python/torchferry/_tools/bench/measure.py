"""Checks the contenders of one contest, and times them in turns."""

import statistics
import time

import torch

from torchferry._tools.bench.batches import leaves
from torchferry._tools.bench.contest import Contender, Contest
from torchferry._tools.bench.machine import Machine
from torchferry._tools.bench.results import Calls, Metric, Result, Row, Spread

# A workload whose peers are so slow that its rounds have taken this long ends after fewer of them.
LONGEST_SECONDS = 8.0
FEWEST_SLOW_ROUNDS = 3
RUNS_BACK_TO_BACK = 3


def hold(contest: Contest, machine: Machine, *, seconds: float, fewest_rounds: int) -> Result:
    for contender in contest.contenders:
        _check(contender, contest, machine)
    running = [contender for contender in contest.contenders if contender.values != "failed"]
    with machine.timing():
        rounds = _time_in_turns(running, contest, machine, seconds, fewest_rounds)
        for contender in running:
            if not contest.in_other_processes:
                contender.calls = _count_calls(contender, machine)
            if contest.measures_memory:
                contender.peak_bytes = _peak_bytes(contender, machine)
    if machine.kind != "stand-in":  # a stand-in skips copies while timing, so prefetched data is garbage
        for contender in running:
            if contender.values == "right":
                _check(contender, contest, machine)

    is_modelled = machine.compared_by == "modelled"
    compared_by = "arrived" if contest.measures_the_host and is_modelled else machine.compared_by
    return {
        "workload": contest.workload,
        "case": contest.case,
        "direction": contest.direction,
        "description": contest.description,
        "bytes": contest.nbytes,
        "rounds": rounds,
        "compared_by": compared_by,
        "rows": _rows(contest.contenders, compared_by),
    }


def _time_in_turns(
    contenders: list[Contender], contest: Contest, machine: Machine, seconds: float, fewest_rounds: int
) -> int:
    """Adds one sample per round to each contender, and returns the number of rounds."""
    rounds, start, elapsed = 0, time.perf_counter(), 0.0
    while elapsed < seconds or rounds < (fewest_rounds if elapsed < LONGEST_SECONDS else FEWEST_SLOW_ROUNDS):
        for turn in range(len(contenders)):
            _sample(contenders[(rounds + turn) % len(contenders)], contest, machine)
        rounds, elapsed = rounds + 1, time.perf_counter() - start
    return rounds


def _check(contender: Contender, contest: Contest, machine: Machine) -> None:
    """Reads the result as soon as the call returns, as its user would."""
    if contender.role == "limit" or contest.expect is None:
        return
    target = machine.device if contest.direction == "up" else torch.device("cpu")
    expected = contest.expect()
    try:
        tensors = list(leaves(contender.run()))
        is_right = len(tensors) == len(expected) and all(
            tensor.device == target and _agree(tensor.cpu(), values, contest.tolerance)
            for tensor, values in zip(tensors, expected, strict=True)
        )
        contender.values = "right" if is_right else "wrong"
        contender.leaves_pinned = any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors)
    except Exception as error:
        lacks_kernel = machine.kind == "stand-in" and isinstance(error, torch.AcceleratorError)
        contender.values = "unchecked" if lacks_kernel else "failed"
        contender.error = first_line(error)
    machine.synchronize()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _agree(got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if not tolerance:
        return torch.equal(got, expected)
    return bool((got.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _sample(contender: Contender, contest: Contest, machine: Machine) -> None:
    if not contest.has_long_runs:
        contender.run()  # so that the caches hold this contender's code and data, and not its predecessor's
    machine.synchronize()
    runs, result = RUNS_BACK_TO_BACK if contest.frees_results else 1, None
    modelled_start = machine.modelled_seconds()
    start = time.perf_counter()
    for _ in range(runs):
        result = contender.run()
        if contest.frees_results:
            result = None
    returned = time.perf_counter()
    machine.synchronize()
    arrived = time.perf_counter()
    modelled_end = machine.modelled_seconds()
    del result

    times: dict[Metric, float] = {"returned": returned - start}
    if machine.kind != "stand-in":  # a stand-in has no link to wait for
        times["arrived"] = arrived - start
    if modelled_start is not None and modelled_end is not None and not contest.in_other_processes:
        times["modelled"] = modelled_end - modelled_start
    for metric, seconds in times.items():
        contender.samples.setdefault(metric, []).append(seconds / runs / contender.batches_per_run)


def _count_calls(contender: Contender, machine: Machine) -> Calls | None:
    before = machine.driver_calls()
    if before is None:
        return None
    contender.run()
    after = machine.driver_calls()
    machine.synchronize()
    assert after is not None
    made = {name: round((after[name] - before[name]) / contender.batches_per_run) for name in after}
    copies = made["h2d"] + made["d2h"] + made["d2d"]
    return {"copies": copies, "kernels": made["kernels"], "host_waits": made["host_waits"], "bytes": made["bytes"]}


def _peak_bytes(contender: Contender, machine: Machine) -> int:
    before = machine.allocated_bytes()
    torch.accelerator.reset_peak_memory_stats()
    contender.run()
    return contender.held_bytes + torch.accelerator.max_memory_allocated() - before


def _spread(samples: list[float] | None) -> Spread | None:
    if samples is None:
        return None
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return {"median": median, "lower_quartile": lower, "upper_quartile": upper}


def _rows(contenders: list[Contender], compared_by: Metric) -> list[Row]:
    ranked = [
        contender
        for contender in contenders
        if contender.role != "limit" and contender.values not in ("wrong", "failed")
    ]
    medians = {contender.name: statistics.median(contender.samples[compared_by]) for contender in ranked}
    best_peer = min((medians[contender.name] for contender in ranked if contender.role == "peer"), default=None)
    return [
        {
            "name": contender.name,
            "role": contender.role,
            "values": contender.values,
            "leaves_pinned": contender.leaves_pinned,
            "error": contender.error,
            "returned": _spread(contender.samples.get("returned")),
            "arrived": _spread(contender.samples.get("arrived")),
            "modelled": _spread(contender.samples.get("modelled")),
            "calls": contender.calls,
            "peak_bytes": contender.peak_bytes,
            "speedup": best_peer / own if best_peer and (own := medians.get(contender.name)) else None,
        }
        for contender in contenders
    ]
