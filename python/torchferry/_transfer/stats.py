from dataclasses import dataclass

from torchferry import _C
from torchferry._support.arguments import at_least


@dataclass(frozen=True)
class Stats:
    """Totals for the process."""

    copies: int
    """Copies from one device to another, the host included."""
    bytes: int
    """What those copies carried."""
    host_waits: int
    """Times that a caller's thread waited for a device. Background threads do not count."""
    staging_bytes: int
    """Pinned staging memory held now."""
    pinned_bytes: int
    """All pinned memory held now: staging, and that of offloaded weights and activations."""


def stats() -> Stats:
    """Return the process's totals.

    Examples:
        >>> import torch, torchferry as ferry
        >>> before = ferry.stats().copies
        >>> batch = ferry.to([torch.ones(2), torch.ones(3)], "sim:0")
        >>> ferry.stats().copies - before
        1
    """
    return Stats(*_C.stats())


def set_staging_limit(nbytes: int) -> None:
    """Cap the pinned staging memory of the process, half for each direction. The default is 128 MiB.

    The same number caps the ordinary memory that is kept from freed downloads for reuse. A change also empties torch's
    cache of pinned memory, so call it once at start-up.

    Raises:
        ValueError: `nbytes` is below 32 KiB.

    Examples:
        >>> import torchferry as ferry
        >>> ferry.set_staging_limit(64 << 20)
    """
    _C.set_staging_limit(min(at_least(1, "nbytes", nbytes), 1 << 62))
