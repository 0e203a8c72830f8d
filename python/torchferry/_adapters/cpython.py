"""The interpreter's own internals."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator


def before_threads_are_joined(callback: Callable[[], object]) -> None:
    """Unlike `atexit`, it also works in a forked multiprocessing child. Raises RuntimeError during shutdown."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def join_threads() -> None:
    """What the interpreter does first at exit."""
    threading._shutdown()  # type: ignore[attr-defined]


def warn_caller(message: str) -> None:
    """Names the user's line, as `skip_file_prefixes` does from Python 3.12 on."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("torchferry", "contextlib"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _return_self(self: object) -> object:
    return self


def is_own_iterator(source: object) -> bool:
    """Whether `iter(source)` is `source`, where it had stopped. An `__iter__` that does anything else may rewind.

    It compares bytecode, since calling such a method to find out would do the rewinding.
    """
    if not isinstance(source, Iterator):
        return False
    method = type(source).__iter__
    if inspect.isfunction(method):
        return method.__code__.co_code == _return_self.__code__.co_code
    return iter(source) is source
