"""What differs between the back ends. Making one creates no context."""

import contextlib
import os
import time

import torch
from pauses import pausing_for

import torchferry as ferry
from torchferry.sim._cuda import is_active


class MissingBackend(Exception):
    pass


class Simulated:
    is_real = False

    def stall(self, stream, seconds):
        """Stop `stream`. Returns a function that ends the stall and tells whether it had lasted until then.

        Only on a GPU does it end by itself, after `seconds`.
        """
        hold = ferry._sim.hold(stream.device_index, stream.stream_id)
        return lambda: ferry._sim.release(hold)

    def watching_for_a_wait(self, seconds):
        """Yields a function that tells whether a stall that has ended was waited for. Here nothing else ends one."""
        return contextlib.nullcontext(lambda: True)

    def driver_calls(self):
        return {**ferry.sim.counters(), "event_records": ferry._sim.event_records()}

    def contexts(self):
        return ferry.sim.contexts()

    def cap_memory(self, device, nbytes):
        ferry.sim.set_memory_limit(nbytes, device)


class Cuda:
    type, module = "cuda", torch.cuda
    captures_graphs = True

    def allocations(self):
        """How often torch has asked the driver for device memory and for pinned memory."""
        on_devices = sum(torch.cuda.memory_stats(index).get("num_device_alloc", 0) for index in self.contexts())
        return {"device": on_devices, "pinned": torch.cuda.host_memory_stats()["num_host_alloc"]}


class Sim(Simulated):
    captures_graphs = False

    def __init__(self):
        ferry.sim.enable(devices=4)
        self.type, self.module = "sim", torch.sim

    def allocations(self):
        return {memory: ferry.sim.counters()[f"{memory}_allocs"] for memory in ("device", "pinned")}


class Standin(Simulated, Cuda):
    """PyTorch's real CUDA code, over the stand-in runtime."""

    def __init__(self):
        if not is_active():
            raise MissingBackend("Start pytest with: python -m torchferry check --cuda -m pytest")


class Gpu(Cuda):
    """Stalls a stream with a real kernel. It cannot be cut short, so a test has that long to do its part."""

    is_real = True
    _cycles_per_second = None

    def __init__(self):
        # By default all streams share eight hardware queues, so a stall could hold up a stream that it was not put on.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        if not torch.cuda.is_available():
            raise MissingBackend(f"torch {torch.__version__} finds no GPU.")
        if "no GPU" in (name := torch.cuda.get_device_name(0)):
            raise MissingBackend(f"The device is a stand-in: {name}.")

    def contexts(self):
        return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]

    def cap_memory(self, device, nbytes):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(1.0 if nbytes is None else nbytes / total, device)

    def stall(self, stream, seconds):
        with torch.cuda.stream(stream):
            self._cycles_per_second = self._cycles_per_second or self._calibrate(stream)
            torch.cuda._sleep(int(seconds * self._cycles_per_second))
        end = stream.record_event()
        return lambda: not end.query()

    def watching_for_a_wait(self, seconds):
        """A host that waits for a stall spends most of it in one call. One that is only slow spends it in many."""
        return pausing_for(seconds / 2)

    def _calibrate(self, stream):
        def seconds(cycles):
            start = time.perf_counter()
            torch.cuda._sleep(cycles)
            stream.synchronize()
            return time.perf_counter() - start

        trial = 100_000_000  # the fastest of three, since the first loads the kernel and raises the clock rate
        return trial / min(seconds(trial) for _ in range(3))


BACKENDS = {"sim": Sim, "standin": Standin, "gpu": Gpu}
