"""Brings background work to rest while the interpreter can still run it."""

import atexit
import functools
import threading
from contextlib import suppress

from torchferry import _C


@functools.cache
def settle_at_exit(user: str) -> None:
    """Register on first use by each `user`: handlers run last in, first out, and so before what it relies on closes."""
    atexit.register(_C.begin_exit)
    # This hook also runs in a forked multiprocessing child, which skips atexit. It refuses once shutdown has begun.
    with suppress(RuntimeError):
        threading._register_atexit(_C.flush_sinks)  # type: ignore[attr-defined]
