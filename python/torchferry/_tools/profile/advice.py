"""Chooses the one change that could save the most."""

import os
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from torchferry._tools.profile.session import Findings, Loader

Times = dict[str, float]
_Change = tuple[float, str, str]  # the most seconds that it could save, its text and its line
_LEAST_LOADING = 2e-3  # seconds per step; below that, workers may cost more than they save
_SMALLEST_SHARE = 0.1  # of a step, that is worth a change


class Advice(TypedDict):
    text: str
    line: str | None
    """To paste. None if nothing would help."""
    seconds_saved: float
    """At most, per step."""


class _Lines(NamedTuple):
    """To paste, in the words of whatever iterates the loader."""

    prefetching: str
    casting: str


def advise(found: Findings, seconds: Times, weights: float, waiting_line: str | None) -> Advice:
    changes = _changes(found, seconds, weights)
    saved, text, line = max(changes, key=lambda change: change[0], default=(0, "", ""))
    if saved >= _SMALLEST_SHARE * sum(seconds.values()):
        return {"text": text, "line": line, "seconds_saved": saved}
    largest = max(seconds, key=seconds.__getitem__)
    why = {"compute": "the device is busy computing", "host": "the device waits for the program's own code"}
    further = " further" if _uses_torchferry(found) else ""
    text = f"torchferry would not help{further}: {why.get(largest, 'little is left to hide')}."
    if largest == "host" and waiting_line:
        text += f" The host could run ahead without the wait at {waiting_line}."
    return {"text": text, "line": None, "seconds_saved": 0}


def _uses_torchferry(found: Findings) -> bool:
    return found.is_offloaded or _copies_ahead(found)


def _copies_ahead(found: Findings) -> bool:
    """Under a trainer no prefetcher is seen, but the engine moves the batches."""
    tally = found.tally
    return found.is_prefetched or tally.engine_bytes - tally.weight_bytes >= tally.steps * found.batch_bytes / 4 > 0


def _changes(found: Findings, seconds: Times, weights: float) -> Iterator[_Change]:
    copies, hand_off, loading = seconds["copies"] - weights, seconds["hand-off"], seconds["loading"]
    if (loader := found.loader) is not None:
        yield from _changes_to_workers(found, loader, loading, sum(seconds.values()))
    elif found.is_prefetched:
        yield loading, "Produce the batches on a thread.", "ferry.prefetch(source, device, thread=True)"
    if found.batch_bytes and not _copies_ahead(found):
        # A copy can hide only behind the rest of the step.
        hidden = min(copies, sum(seconds.values()) - copies)
        yield (
            hand_off + hidden,
            "Hand batches over in shared memory, and copy them ahead.",
            _lines_for(found).prefetching,
        )
    elif loader and loader.workers and not found.has_hand_off:
        yield hand_off, "Give the loader the hand-off.", "DataLoader(..., collate_fn=ferry.collate(your_function))"
    if found.image_bytes_saved:
        share = found.image_bytes_saved / found.batch_bytes
        text = "Keep the images in uint8 until they are on the device, and convert them there."
        yield share * (copies + hand_off), text, "images = images.float().div_(255)  # after the move"
    elif found.float_bytes:
        text = "Send fewer bytes: floating-point tensors can cross in 16 bits, if the model computes in those."
        yield copies * found.float_bytes / found.batch_bytes / 2, text, _lines_for(found).casting
    if found.is_offloaded:
        text = "Keep more weights on the device, or give each forward more work: a larger batch, or an assistant model."
        yield weights, text, f'ferry.offload(model, "{found.device}", budget="85%")  # of the free memory'


def _changes_to_workers(found: Findings, loader: Loader, loading: float, step: float) -> Iterator[_Change]:
    if loading <= _LEAST_LOADING:
        return
    workers, cores = loader.workers, len(os.sched_getaffinity(0))
    call, prefix = ("TrainingArguments", "dataloader_") if "transformers" in found.iterated_by else ("DataLoader", "")
    which = f"the loader that is iterated at {loader.line}" if loader.line else "the loader"
    # No number of workers has an epoch's first batch ready.
    starting = loading * loader.first_seconds / loader.seconds if workers and loader.seconds else 0
    if not loader.keeps_workers:
        text = f"Keep the workers of {which} between epochs."
        yield starting, text, f"{call}(..., {prefix}persistent_workers=True)"
    more = max(min(max(4 * workers, 4), cores), 2 * workers, 2)
    text = f"Give {which} more workers." if workers else f"Give {which} workers, and prefetch its batches."
    line = f"{call}(..., {prefix}num_workers={more}, {prefix}persistent_workers=True)"
    if loader.is_stream and workers < 2:
        text += "\nFirst have its dataset yield only a worker's share, by get_worker_info(), or each sample repeats."
        line += "  # once the dataset is sharded"
    if workers >= cores:
        text += f"\nThis process has only {cores} cores, so that helps only if samples wait for I/O."
    # The workers run beside the step, so they must shorten all of it.
    yield min(loading - starting, (step if workers else loading) * (1 - workers / more)), text, line


def _lines_for(found: Findings) -> _Lines:
    if "accelerate" in found.iterated_by:
        return _Lines(
            "ferry.compat.install(prefetch=2)",
            'return ferry.to(batch, "cpu", dtype=torch.bfloat16)  # at the end of the collate function',
        )
    if not found.iterated_by.isdisjoint({"lightning", "pytorch_lightning"}):
        return _Lines(
            "Trainer(callbacks=[ferry.lightning.Prefetch()])",
            "Trainer(callbacks=[ferry.lightning.Prefetch(dtype=torch.bfloat16)])",
        )
    return _Lines(
        "for batch in ferry.prefetch(loader, device):  # inside any enumerate",
        "ferry.prefetch(loader, device, dtype=torch.bfloat16)",
    )
