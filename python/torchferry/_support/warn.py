"""Warnings that name the user's line, however deep in the package they arise."""

import inspect
import warnings


def warn_caller(message: str) -> None:
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("torchferry", "contextlib"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
