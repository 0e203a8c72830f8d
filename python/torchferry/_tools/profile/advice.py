"""Chooses the one change that could save the most."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import TypedDict

from torchferry._C import StepTimes
from torchferry._tools.profile.findings import Findings, Loader

Times = dict[str, float]
_Change = tuple[float, str, str]  # the most seconds that it could save, its text and its line
_LEAST_LOADING = 2e-3  # seconds per step; below that, workers may cost more than they save
_SMALLEST_SHARE = 0.1  # of a step, that is worth a change
_RUNS_AHEAD = "Their code then runs early, which reorders its random draws."
_PREFETCHING = "for batch in ferry.prefetch(loader, device):  # inside any enumerate"
_TRAINERS_LINES: dict[str | None, str] = {  # by the package that iterates the loader
    "accelerate": "ferry.compat.install(prefetch=2)",
    **dict.fromkeys(("lightning", "pytorch_lightning"), "Trainer(callbacks=[ferry.lightning.Prefetch()])"),
}


class Advice(TypedDict):
    text: str
    line: str | None
    """To paste. None if nothing would help."""
    seconds_saved: float
    """At most, per step."""


def advise(found: Findings, times: StepTimes, seconds: Times, waiting_line: str | None) -> Advice:
    step = sum(seconds.values())
    changes = chain(_changes_to_loading(found, seconds), _changes_to_copies(found, times, seconds))
    saved, text, line = max(changes, key=lambda change: change[0], default=(0, "", ""))
    if saved >= _SMALLEST_SHARE * step:
        return {"text": text, "line": line, "seconds_saved": saved}
    largest = max(seconds, key=seconds.__getitem__)
    why = {"compute": "the device is busy computing", "host": "the device waits for the program's own code"}
    further = " further" if found.is_offloaded or _copies_ahead(found, times) else ""
    text = f"torchferry would not help{further}: {why.get(largest, 'little is left to hide')}."
    if largest == "host" and waiting_line:
        text += f" The host could run ahead without the wait at {waiting_line}."
    return {"text": text, "line": None, "seconds_saved": 0}


def _copies_ahead(found: Findings, times: StepTimes) -> bool:
    """Whether most batches are prefetched. Under a trainer no prefetcher is seen, but the engine moves them."""
    counts = found.tally.counts
    by_engine = (counts.engine_bytes - counts.weight_bytes) / counts.steps
    is_mostly_by_engine = by_engine > 0 and times.plain_uploads <= times.uploads + _SMALLEST_SHARE * times.compute
    return is_mostly_by_engine and (found.is_prefetched or _trainer_of(found) is not None)


def _trainer_of(found: Findings) -> str | None:
    return next((package for package in _TRAINERS_LINES if package in found.iterated_by), None)


def _changes_to_loading(found: Findings, seconds: Times) -> Iterator[_Change]:
    loading, step = seconds["loading"], sum(seconds.values())
    if found.loader is not None:
        yield from _changes_to_workers(found, found.loader, loading, step)
    elif found.is_prefetched and not found.runs_ahead:
        text = f"Produce the batches on a thread. {_RUNS_AHEAD}"
        yield min(loading, step - loading), text, "ferry.prefetch(source, device, thread=True)"


def _changes_to_copies(found: Findings, times: StepTimes, seconds: Times) -> Iterator[_Change]:
    step, hand_off = sum(seconds.values()), seconds["hand-off"]
    uploads, downloads = (times.uploads + times.plain_uploads) / times.steps, times.downloads / times.steps
    # A copy can hide only behind the rest of the step.
    yield from _ways_to_copy_ahead(found, _copies_ahead(found, times), hand_off, min(uploads, step - uploads))
    text = "Download the results in the background, and handle them on a thread."
    yield min(downloads, step - downloads), text, "sink.put(results)  # inside `with ferry.Sink(handle) as sink:`"
    if found.image_bytes_saved:
        share = found.image_bytes_saved / found.batch_bytes
        text = "If the images are decoded to uint8, keep them so until they are on the device, and convert them there."
        yield share * (uploads + hand_off), text, "images = images.float().div_(255)  # after the move"
    elif found.float_bytes:
        text = "Send fewer bytes: if the model computes in 16 bits, its inputs can cross in those. Targets should not."
        line = "inputs = inputs.bfloat16()  # in the dataset or the collate function"
        yield uploads * found.float_bytes / found.batch_bytes / 2, text, line
    if found.is_offloaded:
        text = "Keep more weights on the device, or give each forward more work: a larger batch, or an assistant model."
        line = f'ferry.offload(model, "{found.device}", budget="85%")  # of the free memory'
        yield times.weights / times.steps, text, line


def _ways_to_copy_ahead(found: Findings, does_so: bool, hand_off: float, hidden: float) -> Iterator[_Change]:
    loader, waits = found.loader, found.tally.waits
    prefetching = _TRAINERS_LINES.get(_trainer_of(found), _PREFETCHING)
    # Only a worker's batch is copied before it is taken. Any other needs queued compute to hide behind.
    is_taken_too_late = 2 * waits.for_results >= waits.steps and not found.runs_ahead
    if loader is None:
        if not found.runs_ahead and not found.is_offloaded:
            text = f"Yield the batches from a generator, and copy them ahead. {_RUNS_AHEAD}"
            yield hidden, text, "for batch in ferry.prefetch(batches, device, thread=False):"
    elif not loader.workers and is_taken_too_late:
        worker = _loader_line(found, num_workers=1)
        text = "Give the loader a worker, so that its batches can be copied ahead."
        yield hidden, text, worker if does_so else f"{worker}\n{prefetching}"
    elif not does_so:
        with_workers = "Hand batches over in shared memory, and copy them ahead."
        text = with_workers if loader.workers else "Copy each batch beside the compute that is still queued."
        yield hand_off + hidden, text, prefetching
    elif loader.workers and not found.has_hand_off:
        yield hand_off, "Give the loader the hand-off.", "DataLoader(..., collate_fn=ferry.collate(your_function))"


def _loader_line(found: Findings, **options: object) -> str:
    call, prefix = ("TrainingArguments", "dataloader_") if "transformers" in found.iterated_by else ("DataLoader", "")
    return f"{call}(..., {', '.join(f'{prefix}{name}={value}' for name, value in options.items())})"


def _changes_to_workers(found: Findings, loader: Loader, loading: float, step: float) -> Iterator[_Change]:
    if loading <= _LEAST_LOADING:
        return
    workers, cores = loader.workers, len(os.sched_getaffinity(0))
    which = f"the loader (iterated at {loader.line})" if loader.line else "the loader"
    # No number of workers has an epoch's first batch ready.
    starting = loading * loader.first_seconds / loader.seconds if workers and loader.seconds else 0
    if not loader.keeps_workers:
        text = f"Keep the workers of {which} between epochs."
        yield starting, text, _loader_line(found, persistent_workers=True)
    more = max(min(max(4 * workers, 4), cores), 2 * workers, 2)
    text = f"Give {which} {'more ' if workers else ''}workers."
    line = _loader_line(found, num_workers=more, persistent_workers=True)
    if loader.is_stream and workers < 2:
        text += "\nFirst have its dataset yield only a worker's share, by get_worker_info(), or each sample repeats."
        line += "  # once the dataset is sharded"
    if workers >= cores:
        text += f"\nThis process has only {cores} cores, so that helps only if samples wait for I/O."
    # The workers run beside the step, so they must shorten all of it.
    yield min(loading - starting, (step if workers else loading) * (1 - workers / more)), text, line
