"""Brings background work to rest while the interpreter can still run it, and keeps forked children safe."""

import atexit
import functools
import gc
import os
import threading

from torchferry import _C


@functools.cache
def settle_at_exit(user: str) -> None:
    """Register on first use by each `user`: handlers run last in, first out, and so before what it relies on closes."""
    atexit.register(_C.begin_exit)
    # This hook also runs in a forked multiprocessing child, which skips atexit. It refuses once shutdown has begun.
    try:
        threading._register_atexit(_C.flush_sinks)  # type: ignore[attr-defined]
    except RuntimeError:
        if threading.current_thread() is threading.main_thread():
            _C.begin_exit()  # this is an exit handler, so ours would never run


def _spare_inherited_garbage() -> None:
    """Freeing a result that crossed streams calls the driver, which aborts a forked child such as a loader's worker."""
    if _C.has_used_a_device():
        gc.freeze()


os.register_at_fork(after_in_child=_spare_inherited_garbage)
