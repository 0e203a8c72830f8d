"""The ways to provoke a race, the same on every back end."""

import contextlib

import pytest
import torch

import torchferry as ferry

ENGINE_PRIORITY = -2


class Machine:
    def __init__(self, backend):
        self.backend = backend
        self.module = backend.module
        last = self.module.device_count() - 1
        self.device = torch.device(backend.type, last)
        self.peer = torch.device(backend.type, last - 1) if last > 0 else None
        self.module.set_device(self.device)
        self.engine_streams = self._open_lane()
        self.skipped_stalls = None  # a count while a test is being warmed up

    def _open_lane(self):
        """Torch deals the streams of one priority in a circle, so the engine's lie between two draws around it."""

        def draw():
            return self.module.Stream(self.device, priority=ENGINE_PRIORITY)

        before = draw()
        ferry.to(torch.zeros(1), self.device)
        after = draw()
        while draw() != before:
            pass
        streams = list(iter(draw, after))
        assert streams, f"the engine drew no stream of priority {ENGINE_PRIORITY}"
        return streams

    def settle(self):
        for index in self.backend.contexts():
            self.module.synchronize(index)

    def current_stream(self, device=None):
        return self.module.current_stream(device or self.device)

    @contextlib.contextmanager
    def on(self, stream):
        with self.module.stream(stream):
            yield stream

    def new_stream(self):
        return self.module.Stream(self.device)

    def on_new_stream(self):
        return self.on(self.new_stream())

    @contextlib.contextmanager
    def _stalled(self, streams, may_wait):
        if self.skipped_stalls is not None:
            self.skipped_stalls += 1
            streams = []
        ends = [self.backend.stall(stream) for stream in streams]
        try:
            yield
        finally:
            lasted = [end() for end in ends]
        assert may_wait or all(lasted), "the host waited for the device"

    def busy(self, device=None, *, may_wait=False):
        """A long kernel runs on the current stream. Unless `may_wait`, the block fails if it waits for that."""
        return self._stalled([self.current_stream(device)], may_wait)

    def slow_link(self, *, may_wait=False):
        """Copies on the engine's own streams take long. Unless `may_wait`, the block fails if it waits for one."""
        return self._stalled(self.engine_streams, may_wait)

    def warm_up(self, action):
        """Load the kernels and fill the pools that `action` needs: a driver may wait while it does either."""
        for _ in range(2):
            action()
            self.settle()

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that the end of the block fills with the driver calls made in it."""
        before = self.backend.driver_calls()
        if before is None:
            pytest.skip("a real driver does not count its calls")
        calls = {}
        yield calls
        calls.update({name: total - before[name] for name, total in self.backend.driver_calls().items()})

    @contextlib.contextmanager
    def memory_left(self, nbytes):
        self.settle()
        self.module.empty_cache()
        self.backend.cap_memory(self.device, self.module.memory_reserved(self.device) + nbytes)
        try:
            yield
        finally:
            self.backend.cap_memory(self.device, None)
