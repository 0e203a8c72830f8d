"""What differs between the back ends. Making one creates no context."""

import time

import torch

import torchferry as ferry
from torchferry.sim._cuda import is_active


class MissingBackend(Exception):
    pass


class Simulated:
    def stall(self, stream):
        """Stop `stream`. Returns a function that ends the stall and tells whether it had lasted until then."""
        hold = ferry._sim.hold(stream.device_index, stream.stream_id)
        return lambda: ferry._sim.release(hold)

    def driver_calls(self):
        return {**ferry.sim.counters(), "event_records": ferry._sim.event_records()}

    def contexts(self):
        return ferry.sim.contexts()

    def cap_memory(self, device, nbytes):
        ferry.sim.set_memory_limit(nbytes, device)


class Sim(Simulated):
    captures_graphs = False

    def __init__(self):
        ferry.sim.enable(devices=4)
        self.type, self.module = "sim", torch.sim


class Standin(Simulated):
    """PyTorch's real CUDA code, over the stand-in runtime."""

    type, module = "cuda", torch.cuda
    captures_graphs = True

    def __init__(self):
        if not is_active():
            raise MissingBackend("Start pytest with: python -m torchferry check --cuda -m pytest")


class Gpu:
    """Stalls a stream with a real kernel. It cannot be cut short, so a test has that long to do its part."""

    type, module = "cuda", torch.cuda
    captures_graphs = True
    STALL_SECONDS = 0.3
    _cycles = None

    def __init__(self):
        if not torch.cuda.is_available():
            raise MissingBackend(f"torch {torch.__version__} finds no GPU.")
        if "no GPU" in (name := torch.cuda.get_device_name(0)):
            raise MissingBackend(f"The device is a stand-in: {name}.")

    def driver_calls(self):
        return None

    def contexts(self):
        return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]

    def cap_memory(self, device, nbytes):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(1.0 if nbytes is None else nbytes / total, device)

    def stall(self, stream):
        with torch.cuda.stream(stream):
            self._cycles = self._cycles or self._calibrate(stream)
            torch.cuda._sleep(self._cycles)
        end = stream.record_event()
        return lambda: not end.query()

    def _calibrate(self, stream):
        def seconds(cycles):
            start = time.perf_counter()
            torch.cuda._sleep(cycles)
            stream.synchronize()
            return time.perf_counter() - start

        trial = 100_000_000  # the fastest of three, since the first loads the kernel and raises the clock rate
        return int(trial * self.STALL_SECONDS / min(seconds(trial) for _ in range(3)))


BACKENDS = {"sim": Sim, "standin": Standin, "gpu": Gpu}
