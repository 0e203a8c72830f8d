"""Where the tensors lie in a file from `torch.save`."""

import os
from typing import Any

import torch

from torchferry._adapters.torch import TORCH


def load_without_values(path: os.PathLike[str]) -> Any:
    """What `torch.save` wrote, with tensors that have no memory. `offset_in_archive` says where their values are."""
    TORCH.require("reading what torch.save wrote")
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        return torch.load(path, map_location="cpu", weights_only=True)


def offset_in_archive(tensor: torch.Tensor) -> int | None:
    """Where the storage of a tensor from `load_without_values` begins. None if its values are not just those bytes."""
    from torch._subclasses.fake_tensor import FakeTensor

    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def bytes_in_archive(tensor: torch.Tensor) -> int:
    """The size of that storage. Torch 2.10 multiplies it by the size of an element once too often."""
    return tensor.untyped_storage().nbytes() // (tensor.itemsize if torch.__version__ < "2.11" else 1)
