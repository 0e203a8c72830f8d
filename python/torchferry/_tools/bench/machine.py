"""The device under test, and what can honestly be measured on it."""

import contextlib
import functools
import gc
import importlib
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import torchferry as ferry
from torchferry import _sim
from torchferry._tools.bench.results import Header, Kind, Metric

# A stand-in for the CUDA runtime names its device "MODULE (no GPU)". Unless it is torchferry's own, that module has
# `schedule` and `counters`.
STANDIN_SUFFIX = " (no GPU)"
SIMULATED_KERNEL_MS = 0.35


class DeviceError(Exception):
    pass


class Unavailable(Exception):
    """A workload cannot run here. The message says what it needs."""


class Machine:
    """A real accelerator."""

    kind: Kind = "real"
    compared_by: Metric = "arrived"

    def __init__(self, device: torch.device, name: str) -> None:
        self.device = device
        self.name = name

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def compute(self, kernels: int) -> None:
        """Queue work that stands for a model's: products of two 2048 by 2048 matrices."""
        for _ in range(kernels):
            torch.mm(self._matrix, self._matrix)

    def computing(self) -> "Machine":
        """The same device, for a workload whose time is mostly the device's own work."""
        return self

    def allocated_bytes(self) -> int:
        self.synchronize()
        time.sleep(0.01)  # autograd's thread lets go of the last backward
        gc.collect(1)
        return torch.accelerator.memory_allocated(self.device)

    def modelled_seconds(self) -> float | None:
        return None

    def driver_calls(self) -> dict[str, int] | None:
        return None

    def timing(self) -> contextlib.AbstractContextManager[None]:
        """Measurements belong inside this block, and checks of values outside it."""
        return contextlib.nullcontext()

    def header(self) -> Header:
        return {
            "kind": self.kind,
            "device": str(self.device),
            "device_name": self.name,
            "cpu": _cpu_name(),
            "cores": os.cpu_count() or 1,
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        }

    @functools.cached_property
    def _matrix(self) -> torch.Tensor:
        return torch.rand(2048, 2048).to(self.device)


class Simulator(Machine):
    kind = "simulated"
    compared_by = "modelled"

    def compute(self, kernels: int) -> None:
        ferry.sim.work(kernels * SIMULATED_KERNEL_MS, self.device)

    def modelled_seconds(self) -> float:
        return ferry.sim.now() / 1000

    def driver_calls(self) -> dict[str, int]:
        return ferry.sim.counters()


class Standin(Machine):
    """The stand-in CUDA runtime of `check --cuda`. While timing, it only counts the driver's calls."""

    kind = "stand-in"
    compared_by = "returned"

    def compute(self, kernels: int) -> None:
        """Only the host's time is measured here."""

    def computing(self) -> Machine:
        return Simulator(self.device, self.name)

    def driver_calls(self) -> dict[str, int]:
        return ferry.sim.counters()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._drop_device_work(True)
        try:
            yield
        finally:
            self._drop_device_work(False)

    def _drop_device_work(self, on: bool) -> None:
        _sim.set_host_only(on)


class OtherStandin(Standin):
    def __init__(self, device: torch.device, name: str) -> None:
        super().__init__(device, name)
        module = name.removesuffix(STANDIN_SUFFIX)
        try:
            self._controls = importlib.import_module(module)
        except ImportError as error:
            raise DeviceError(f"{device} is a stand-in, but its controls, `{module}`, cannot be imported.") from error

    def computing(self) -> Machine:
        raise Unavailable("a GPU or the simulator's clock")

    def driver_calls(self) -> dict[str, int]:
        return dict(self._controls.counters())

    def _drop_device_work(self, on: bool) -> None:
        self._controls.schedule("host-only" if on else "late")


def open_machine(wanted: str | None = None) -> Machine:
    """Make the named device current. By default it is the machine's accelerator, or else the simulator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    wanted = wanted or (accelerator.type if accelerator else "sim")
    if wanted.partition(":")[0] == "sim":
        ferry.sim.enable()
        accelerator = torch.device("sim")
    try:
        device = torch.device(wanted)
    except RuntimeError:
        raise DeviceError(f"{wanted!r} is not a device. Name one such as cuda:0 or sim.") from None
    if accelerator is None or device.type != accelerator.type:
        choices = f"{accelerator.type} or sim" if accelerator else "sim, since torch finds no other"
        raise DeviceError(f"{device} is not an accelerator of this machine. Use {choices}.")
    device = torch.device(device.type, device.index or 0)
    if device.index >= (count := torch.accelerator.device_count()):
        raise DeviceError(f"There is no {device}: the last one is {device.type}:{count - 1}.")

    torch.accelerator.set_device_index(device.index)
    module = torch.get_device_module(device)
    name = module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
    if device.type == "sim":
        return Simulator(device, name)
    if _sim.device_type() == "cuda":
        return Standin(device, name)
    return (OtherStandin if name.endswith(STANDIN_SUFFIX) else Machine)(device, name)


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
