"""Keeps prefetchers and accelerate's prepared loaders apart: either one around the other would train wrongly."""

import gc
import sys
from types import FrameType, GeneratorType

_MOST_OBJECTS = 500  # that a search for a prepared loader looks into
_REMEDY = "Call torchferry.compat.install(prefetch=2), and iterate over accelerator.prepare(loader) itself."


def _is_prepared(obj: object) -> bool:
    return any(
        base.__name__ == "DataLoaderStateMixin" and base.__module__.startswith("accelerate.")
        for base in type(obj).__mro__
    )


def _is_epoch_of_prepared(obj: object) -> bool:
    frame = obj.gi_frame if isinstance(obj, GeneratorType) and obj.gi_code.co_name == "__iter__" else None
    return frame is not None and _is_prepared(frame.f_locals.get("self"))


def _reads_prepared(source: object) -> bool:
    """Whether `source` is a prepared loader, or leads through other iterables to the iterator of one."""
    queue, seen = [source], {id(source)}
    for obj in queue:
        if _is_prepared(obj):
            if obj is source:
                return True
            continue  # a source may know a loader that it does not read
        if _is_epoch_of_prepared(obj):
            return True
        if not (isinstance(obj, list | tuple | dict) and len(obj) > _MOST_OBJECTS):
            for held in gc.get_referents(obj):
                if id(held) not in seen and len(queue) < _MOST_OBJECTS and hasattr(type(held), "__iter__"):
                    seen.add(id(held))
                    queue.append(held)
    return False


def refuse_prepared(source: object) -> None:
    """Raises TypeError if reading `source` ahead would read a prepared loader ahead."""
    if "accelerate.data_loader" in sys.modules and _reads_prepared(source):
        raise TypeError(
            "prefetch cannot read a loader that accelerate has prepared, also through a wrapper: reading ahead would "
            f"set its end-of-epoch flag early, which breaks gradient accumulation and gather_for_metrics. {_REMEDY}"
        )


def running_loaders() -> object:
    """accelerate's list of the prepared loaders that are in an epoch. It makes a new list when one starts or ends."""
    state = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    return getattr(state, "_shared_state", {}).get("_dataloader_references_ref")


def refuse_preparing(caller: FrameType | None) -> None:
    """Raises TypeError if `caller`, which is inspecting a prefetcher, is accelerate about to prepare it."""
    if caller is None or not str(caller.f_globals.get("__name__")).startswith("accelerate."):
        return
    if caller.f_code.co_name.startswith(("prepare", "_prepare")):
        raise TypeError(
            "accelerate cannot prepare a loader that torchferry.prefetch has wrapped: every rank would get all the "
            f"data, and gradient accumulation would miss the end of the epoch. {_REMEDY}"
        )
