"""The controls of the stand-in CUDA runtime, for a program that run.py has started."""

import ctypes

import torch

SCHEDULES = ("late", "eager", "host-only")
COUNTERS = (
    *("h2d", "d2h", "d2d", "bytes", "pageable", "side_copies", "kernels", "stream_waits", "event_records"),
    *("device_allocs", "pinned_allocs", "host_waits", "device_bytes", "pinned_bytes"),
)

_library = ctypes.CDLL(None)
try:
    _library.standin_begin_stall.restype = ctypes.c_void_p
    _library.standin_end_stall.restype = ctypes.c_bool
except AttributeError:
    raise ImportError("The stand-in runtime is not loaded. Start Python through tests/standin/run.py.") from None


def schedule(name: str) -> None:
    """Run all queued work, and choose when work runs from now on: when it is waited for, at once, or never."""
    if name not in SCHEDULES:
        raise ValueError(f"The schedule must be one of {', '.join(SCHEDULES)}, but is {name!r}.")
    _library.standin_set_schedule(SCHEDULES.index(name))


def counters() -> dict[str, int]:
    """Driver calls so far and bytes held now. `host_waits` is the calling thread's."""
    values = (ctypes.c_int64 * len(COUNTERS))()
    _library.standin_read_counters(values)
    return dict(zip(COUNTERS, values, strict=True))


class Stall:
    """Stops `stream` as an endless kernel would.

    A wait for it ends it: at once on the thread that made it, and after five seconds on any other.
    """

    def __init__(self, stream: torch.Stream) -> None:
        native = torch.cuda.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )
        with torch.cuda.device(stream.device_index):
            self._handles = [_library.standin_begin_stall(ctypes.c_void_p(native.cuda_stream))]

    def end(self) -> bool:
        """Let the stream go on, and return whether it was still stopped."""
        return bool(self._handles) and bool(_library.standin_end_stall(ctypes.c_void_p(self._handles.pop())))
