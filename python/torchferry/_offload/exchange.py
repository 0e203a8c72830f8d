"""Replaces a tensor's contents and class in place, so that ties, lists and the user's references see the change."""

import torch

from torchferry import _private_torch as private


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Like `torch.utils.swap_tensors`, but each keeps its attributes, and may have weak references or a graph."""
    private.swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


class Exchange:
    """Turns `parameter` into `stand_in` until `undo`. The original, with its gradient and hooks, is put aside."""

    def __init__(self, parameter: torch.Tensor, stand_in: torch.Tensor) -> None:
        torch.clear_autocast_cache()  # its references to the parameter would prevent the swap
        swap(parameter, stand_in)
        self._parameter = parameter
        self._original = stand_in

    @property
    def device(self) -> torch.device:
        return self._original.device

    def free_original(self) -> None:
        with torch.inference_mode(self._original.is_inference()):
            self._original.data = self._original.new_empty(0)

    def undo(self, values: torch.Tensor | None) -> None:
        """Puts the original back. If it was freed, `values` refill it, and must be on `self.device`."""
        if values is not None:
            with torch.inference_mode(self._original.is_inference()):
                self._original.data = values.clone() if self._original.is_inference() else values
        torch.clear_autocast_cache()
        swap(self._parameter, self._original)
