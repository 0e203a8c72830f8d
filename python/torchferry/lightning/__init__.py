"""Classes for a Lightning `Trainer`, be it that of `lightning.pytorch` or that of `pytorch_lightning`."""

from torchferry.lightning._prefetch import Prefetch
from torchferry.lightning._sim import SimAccelerator
from torchferry.lightning._writer import PredictionWriter

__all__ = ["PredictionWriter", "Prefetch", "SimAccelerator"]
