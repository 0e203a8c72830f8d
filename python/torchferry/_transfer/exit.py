"""Finishes background work while the interpreter can still run it, and keeps forked children safe."""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import threading

from torchferry import _C
from torchferry._adapters.cpython import before_threads_are_joined

_FLUSHER = "ferry-flush"


@functools.cache
def register_exit_handler(feature: str) -> None:
    """Registers the exit handler once per `feature`, at its first use.

    Handlers run last in, first out. So ours runs before those of whatever the program set up for that feature.
    """
    atexit.register(_C.begin_exit)
    atexit.register(_C.wait_for_autograd_threads)
    try:
        before_threads_are_joined(_flush_sinks)
    except RuntimeError:
        if threading.current_thread() is threading.main_thread():
            _C.begin_exit()  # this is an exit handler, so ours would never run
        else:
            _flush_after_last_thread()


def _flush_sinks() -> None:
    _C.flush_sinks()
    _flush_after_last_thread()


def _flush_after_last_thread() -> None:
    """In a multiprocessing child, threads may outlive the target function and go on putting into sinks."""

    def flush() -> None:
        while others := [thread for thread in threading.enumerate() if _may_put(thread)]:
            others[0].join()
        _C.flush_sinks()

    if multiprocessing.parent_process() is not None and any(map(_may_put, threading.enumerate())):
        with contextlib.suppress(RuntimeError):  # the interpreter is finalizing, and then it does run atexit
            threading.Thread(target=flush, name=_FLUSHER, daemon=False).start()


def _may_put(thread: threading.Thread) -> bool:
    return thread.is_alive() and not thread.daemon and thread is not threading.main_thread() and thread.name != _FLUSHER


def _spare_inherited_garbage() -> None:
    """Freeing a result that crossed streams calls the driver, which aborts a forked child such as a loader's worker."""
    if _C.has_used_a_device():
        gc.freeze()


os.register_at_fork(after_in_child=_spare_inherited_garbage)
