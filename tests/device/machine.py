"""The ways to provoke a race, the same on every back end."""

import contextlib
import gc

import pytest
import torch

import torchferry as ferry

ENGINE_PRIORITY = -2
ATTEMPTS = 4
STALL_SECONDS = 0.3


class Machine:
    def __init__(self, backend):
        self.backend = backend
        self.module = backend.module
        last = self.module.device_count() - 1
        self.device = torch.device(backend.type, last)
        self.peer = torch.device(backend.type, last - 1) if last > 0 else None
        self.module.set_device(self.device)
        self.engine_streams = self._open_lane()
        self._spoilers = []  # why the stalls of this attempt at a test showed nothing
        self._stall_seconds = STALL_SECONDS
        self._streams, self._streams_taken = [], 0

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
        """Each stream has a memory pool of its own, so every attempt at a test gets the same streams."""
        if self._streams_taken == len(self._streams):
            self._streams.append(self.module.Stream(self.device))
        self._streams_taken += 1
        return self._streams[self._streams_taken - 1]

    def on_new_stream(self):
        return self.on(self.new_stream())

    def run(self, test):
        """Call `test` until none of its stalls was spoiled. Whatever it raises, in any attempt, is its failure.

        A driver may wait for a stalled stream while it loads a kernel or grows a pool. The race that the stall was to
        provoke then cannot happen, and a pass shows nothing. The next attempt finds the kernels and the memory ready.
        """
        self._stall_seconds = STALL_SECONDS
        for _ in range(ATTEMPTS):
            self._spoilers, self._streams_taken = [], 0
            test()
            if not self._spoilers:
                return
            gc.collect()
            self.settle()
        pytest.fail(f"a stall was spoiled in each of {ATTEMPTS} attempts: {'; '.join(self._spoilers)}")

    @contextlib.contextmanager
    def _stalled(self, streams, may_wait):
        before = self.backend.allocations()
        ends = [self.backend.stall(stream, self._stall_seconds) for stream in streams]
        try:
            with self.backend.watching_for_a_wait(self._stall_seconds) as has_waited:
                yield
        finally:
            lasted = [end() for end in ends]
        grown = [memory for memory, count in self.backend.allocations().items() if count > before[memory]]
        self._spoilers += [f"the driver allocated {memory} memory during it" for memory in grown]
        if all(lasted):
            return
        if not has_waited():
            self._spoilers.append("it ran out before the host had done its part")
            self._stall_seconds *= 2
        elif not may_wait:
            assert self.backend.is_real, "the host waited for the device"  # only a real driver waits of its own accord
            self._spoilers.append("the host waited for the device")
            self._stall_seconds *= 2  # the pause may have been another, such as for a loader's worker to start

    def busy(self, device=None, *, may_wait=False):
        """A long kernel runs on the current stream until the block ends or, if it `may_wait`, waits for the kernel."""
        return self._stalled([self.current_stream(device)], may_wait)

    def slow_link(self, *, may_wait=False):
        """As `busy`, but on the engine's own streams, so that its copies take long."""
        return self._stalled(self.engine_streams, may_wait)

    def warm_up(self, action):
        """Load the kernels and fill the pools that `action` needs: a driver may wait while it does either."""
        for _ in range(2):
            action()
            self.settle()

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that the end of the block fills with the driver calls made in it. Only simulators count."""
        before = self.backend.driver_calls()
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
