"""Keeps prefetchers and accelerate's prepared loaders apart where one around the other would train wrongly."""

from types import FrameType

_REMEDY = "Call torchferry.compat.install(prefetch=2), and iterate over accelerator.prepare(loader) itself."


def refuse_prepared(source: object) -> None:
    """Raises TypeError if `source`, which is about to be run ahead, is a prepared loader."""
    bases = type(source).__mro__
    if any(base.__name__ == "DataLoaderStateMixin" and base.__module__.startswith("accelerate.") for base in bases):
        raise TypeError(
            "prefetch cannot run a loader that accelerate has prepared ahead of the loop: that would set its "
            f"end-of-epoch flag early, which breaks gradient accumulation and gather_for_metrics. {_REMEDY}"
        )


def refuse_preparing(caller: FrameType | None) -> None:
    """Raises TypeError if `caller`, which is inspecting a prefetcher, is accelerate about to prepare it."""
    if caller is None or not str(caller.f_globals.get("__name__")).startswith("accelerate."):
        return
    if caller.f_code.co_name.startswith(("prepare", "_prepare")):
        raise TypeError(
            "accelerate cannot prepare a loader that torchferry.prefetch has wrapped: every rank would get all the "
            f"data, and gradient accumulation would miss the end of the epoch. {_REMEDY}"
        )
