"""Lightning ships as two packages, and each accepts only its own classes. Ours derive from those of both."""

import importlib
import operator
import types
from typing import Any


def _installed() -> list[types.ModuleType]:
    packages, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            packages.append(importlib.import_module(name))
        except ImportError as error:
            errors.append(error)
    if not packages:
        message = "torchferry.lightning needs Lightning. Install it with `pip install lightning`."
        raise ImportError(message) from errors[0]
    return packages


_PACKAGES = _installed()


def classes(path: str) -> tuple[Any, ...]:
    """The class at `path`, such as "strategies.DDPStrategy", from each package that is installed."""
    return tuple(map(operator.attrgetter(path), _PACKAGES))


def _joined(path: str) -> Any:
    return types.new_class(path.rpartition(".")[2], classes(path))


BasePredictionWriter = _joined("callbacks.BasePredictionWriter")
Callback = _joined("callbacks.Callback")
CUDAAccelerator = _joined("accelerators.CUDAAccelerator")
