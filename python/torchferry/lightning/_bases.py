"""Lightning ships as two packages, and each accepts only its own classes. Ours derive from those of both."""

import importlib
import operator
import sys
import types
from typing import Any


def _installed() -> list[types.ModuleType]:
    """Importing either package takes over a logger that both share, so the one in use gets it back."""
    logger = getattr(sys.modules.get("lightning_utilities.core.rank_zero"), "log", None)
    is_in_use = any(sys.modules.get(name) for name in ("lightning", "lightning_fabric"))
    packages, errors = [], []
    for name in ("pytorch_lightning", "lightning.pytorch"):  # if neither is in use yet, the last keeps the logger
        try:
            packages.append(importlib.import_module(name))
        except ImportError as error:
            errors.append(error)
    if not packages:
        message = "torchferry.lightning needs Lightning. Install it with `pip install lightning`."
        raise ImportError(message) from errors[-1]
    if is_in_use and logger is not None:
        vars(sys.modules["lightning_utilities.core.rank_zero"])["log"] = logger
    return packages[::-1]


_PACKAGES = _installed()


def classes(path: str) -> tuple[Any, ...]:
    """The class at `path`, such as "strategies.DDPStrategy", from each package that is installed."""
    return tuple(map(operator.attrgetter(path), _PACKAGES))


def _joined(path: str) -> Any:
    return types.new_class(path.rpartition(".")[2], classes(path))


BasePredictionWriter = _joined("callbacks.BasePredictionWriter")
Callback = _joined("callbacks.Callback")
CUDAAccelerator = _joined("accelerators.CUDAAccelerator")
