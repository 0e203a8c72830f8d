"""Drop-ins for the functions with which accelerate, Lightning and DistributedDataParallel move a batch.

Each has its original's signature and conventions. It coalesces small tensors, and never returns unfinished values.
"""

from torchferry.compat._accelerate import send_to_device
from torchferry.compat._ddp import recursive_to, to_kwargs
from torchferry.compat._install import install, stats, uninstall
from torchferry.compat._lightning import move_data_to_device

__all__ = ["install", "move_data_to_device", "recursive_to", "send_to_device", "stats", "to_kwargs", "uninstall"]
