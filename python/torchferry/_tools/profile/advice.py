"""Chooses the one change that could save the most."""

import os
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from torchferry._tools.profile.session import Findings

Times = dict[str, float]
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


def _changes(found: Findings, seconds: Times, weights: float) -> Iterator[tuple[float, str, str]]:
    """Each with the most seconds that it could save."""
    copies, hand_off, loading = seconds["copies"] - weights, seconds["hand-off"], seconds["loading"]
    if (loader := found.loader) is not None:
        workers, cores = loader.workers, len(os.sched_getaffinity(0))
        more = max(min(max(4 * workers, 4), cores), 2 * workers, 2)
        which = f"the loader that is iterated at {loader.line}" if loader.line else "the loader"
        text = f"Give {which} more workers." if workers else f"Give {which} workers, and prefetch its batches."
        if workers >= cores:
            text += f"\nThis process has only {cores} cores, so that helps only if samples wait for I/O."
        line = f"DataLoader(..., num_workers={more}, persistent_workers=True)"
        if "transformers" in found.iterated_by:
            line = f"TrainingArguments(..., dataloader_num_workers={more}, dataloader_persistent_workers=True)"
        # The workers run beside the step, so they must shorten all of it.
        if loading > _LEAST_LOADING:
            yield min(loading, (sum(seconds.values()) if workers else loading) * (1 - workers / more)), text, line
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
