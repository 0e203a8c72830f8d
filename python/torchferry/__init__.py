"""Moves nested batches of tensors between the host and accelerators. A result is always safe to use at once."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from torchferry import _version_check  # noqa: F401  # isort: split
from torchferry._activations import offload_activations
from torchferry._build import VERSION as __version__
from torchferry._collate import collate
from torchferry._inputs import place_inputs
from torchferry._move import to
from torchferry._offload import dispatch, offload, restore
from torchferry._prefetch import Prefetcher, PrefetchStats, prefetch
from torchferry._pretrained import from_pretrained
from torchferry._register import register
from torchferry._sink import Sink
from torchferry._stats import Stats, set_staging_limit, stats
from torchferry._transfer import Transfer, to_async

if TYPE_CHECKING:
    from torchferry import compat as compat
    from torchferry import lightning as lightning
    from torchferry import sim as sim

__all__ = [
    "PrefetchStats",
    "Prefetcher",
    "Sink",
    "Stats",
    "Transfer",
    "__version__",
    "collate",
    "dispatch",
    "from_pretrained",
    "offload",
    "offload_activations",
    "place_inputs",
    "prefetch",
    "register",
    "restore",
    "set_staging_limit",
    "stats",
    "to",
    "to_async",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "lightning", "sim"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
