"""Classes for a Lightning `Trainer`, from either `lightning.pytorch` or `pytorch_lightning`."""

from torchferry.lightning._prefetch import Prefetch
from torchferry.lightning._sim import SimAccelerator
from torchferry.lightning._writer import PredictionWriter

__all__ = ["PredictionWriter", "Prefetch", "SimAccelerator"]
