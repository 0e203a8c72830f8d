"""How much memory this process can still take, on the host and on a device."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import torch

_USUAL_RANKS = 8  # on one machine
# For cgroup v2 and v1: the controller, its folder, the files of the limit and the usage, and the page cache's fields.
_CGROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("", "sys/fs/cgroup", "memory.high", "memory.current", ("active_file", "inactive_file")),
    (
        "memory",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def available_memory(root: Path = Path("/")) -> int:
    available = min(
        _fields(root / "proc/meminfo")["MemAvailable:"] << 10, *(left for _, left in _cgroups(root)), 1 << 62
    )
    return max(available, 0)


def total_memory(root: Path = Path("/")) -> int:
    """What the machine, or this process's group, has in all. It does not vary from run to run."""
    return min(_fields(root / "proc/meminfo")["MemTotal:"] << 10, *(limit for limit, _ in _cgroups(root)), 1 << 62)


def host_memory_per_rank() -> int:
    """The available memory, divided among the ranks on this machine."""
    return available_memory() // _local_ranks()


def _local_ranks() -> int:
    if told := os.environ.get("LOCAL_WORLD_SIZE"):  # by torchrun
        return max(int(told), 1)
    # Lightning and other launchers give only the number on all machines. Too high a guess merely leaves more on disk.
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size() if has_group else int(os.environ.get("WORLD_SIZE") or 1)
    return max(min(ranks, max(torch.accelerator.device_count(), _USUAL_RANKS)), 1) if ranks > 1 else 1


def free_memory(device: torch.device) -> int | None:
    """What torch could still allocate on `device`, its own cache included. None if the back end does not say."""
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "mem_get_info"):
        return None
    free, total = backend.mem_get_info(device)
    if hasattr(backend, "get_per_process_memory_fraction"):
        total *= backend.get_per_process_memory_fraction(device)
    return max(0, int(min(free + backend.memory_reserved(device), total) - backend.memory_allocated(device)))


def require_free_memory(device: torch.device) -> int:
    if (free := host_memory_per_rank() if device.type == "cpu" else free_memory(device)) is None:
        raise ValueError(f"{device} does not tell its free memory. Pass a budget in bytes.")
    return free


@contextlib.contextmanager
def collecting_paused() -> Iterator[None]:
    """For code that makes many lasting objects, which the garbage collector would search again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit on this process's group and its ancestors, and what it leaves. The page cache can be reclaimed."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller, mount, limit, usage, cache in _CGROUPS:
            for name in (Path(group), *Path(group).parents) if controller in controllers.split(",") else ():
                folder = root / mount / name.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # not visible in this container, or the limit is "max"
                    most = int((folder / limit).read_text())
                    left = most - int((folder / usage).read_text())
                    statistics = _fields(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                    yield most, left + sum(statistics.get(field, 0) for field in cache)
