"""Moves nested batches of tensors between the host and accelerators. A result is always safe to use at once."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

# These two come first. Under `check --cuda`, importing torch imports our simulator, which needs `binary` to be whole.
import torch as _torch  # noqa: F401

from torchferry._support import binary  # noqa: F401  # The other modules import what it finds.

# isort: split
from torchferry._build import VERSION as __version__
from torchferry._loading.collate import collate
from torchferry._loading.prefetch import Prefetcher, PrefetchStats, prefetch
from torchferry._offload import dispatch, offload, restore
from torchferry._offload.activations import offload_activations
from torchferry._offload.pretrained import from_pretrained
from torchferry._transfer.inputs import place_inputs
from torchferry._transfer.register import register
from torchferry._transfer.sink import Sink
from torchferry._transfer.stats import Stats, set_staging_limit, stats
from torchferry._transfer.to import to
from torchferry._transfer.to_async import Transfer, to_async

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

# Pickles of a module with `place_inputs`, or of a loader with `collate`, may name these modules.
sys.modules["torchferry._inputs"] = sys.modules[place_inputs.__module__]
sys.modules["torchferry._collate"] = sys.modules[collate.__module__]


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "lightning", "sim"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
