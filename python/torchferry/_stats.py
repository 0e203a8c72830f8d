from dataclasses import dataclass

from torchferry import _C
from torchferry._arguments import positive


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


def stats() -> Stats:
    return Stats(*_C.stats())


def set_staging_limit(nbytes: int) -> None:
    """Cap the pinned staging memory of the process, half for each direction. The default is 128 MiB."""
    _C.set_staging_limit(min(positive("nbytes", nbytes), 1 << 62))
