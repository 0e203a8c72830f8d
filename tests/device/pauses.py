"""Tells a thread that is blocked from one that is only slow."""

import contextlib
import sys
import time


@contextlib.contextmanager
def pausing_for(seconds):
    """Yields a function that tells whether this thread has, in the block, gone that long without a call or a return."""
    last, longest, outer = time.perf_counter(), 0, sys.getprofile()

    def note(*event):
        nonlocal last, longest
        now = time.perf_counter()
        last, longest = now, max(longest, now - last)
        if outer:
            outer(*event)

    sys.setprofile(note)
    try:
        yield lambda: longest >= seconds
    finally:
        sys.setprofile(outer)
