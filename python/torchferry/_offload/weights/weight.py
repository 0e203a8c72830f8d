"""The values behind a placeholder: a streamed weight, or a copy that was taken of one."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch

from torchferry._adapters.torch.tensors import version_of
from torchferry._offload.weights.unit import Unit
from torchferry._transfer.to import to


class Expression(NamedTuple):
    """How a placeholder's values are made from a weight."""

    weight: "StreamedWeight | WeightCopy"
    dtype: torch.dtype  # which the weight had then; it may have been cast since
    views: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        if whole.dtype != self.dtype:
            whole = torch.Tensor.to(whole, self.dtype)
        for view in self.views:
            whole = view(whole)
        return whole

    @property
    def is_whole(self) -> bool:
        return not self.views and self.dtype == self.weight.like.dtype


class _Weight:
    def __init__(self, name: str, like: torch.Tensor) -> None:
        self.name = name
        self.like = like  # on meta; it has the weight's version counter
        self.views: WeakValueDictionary[int, Any] = WeakValueDictionary()  # all but its own placeholders, by id
        self.deferred: WeakSet[WeightCopy] = WeakSet()  # copies that have not been computed

    def before_write(self) -> None:
        while self.deferred:
            self.deferred.pop().take_values()


class StreamedWeight(_Weight):
    def __init__(
        self, name: str, like: torch.Tensor, unit: Unit, index: int, cls: type[torch.Tensor], trains: bool
    ) -> None:
        super().__init__(name, like)
        self.streamer = unit.streamer
        self.unit = unit
        self.index = index
        self.cls = cls  # of its real tensors
        self.trains = trains  # whether its model does
        self.placeholders: list[torch.Tensor] = []  # those that modules hold
        self.widened_from: torch.dtype | None = None  # a cast back to this dtype loses nothing

    def before_write(self) -> None:
        super().before_write()
        self.widened_from = None

    @property
    def origin(self) -> "StreamedWeight":
        """The weight that must be lent before `on_device`."""
        return self

    def on_device(self, writing: bool) -> torch.Tensor:
        return self.streamer.lent(self.index, self.cls, writing)

    def read(self) -> torch.Tensor:
        """Returns the values on the host. The caller must not change them, and must copy them to keep them."""
        return self.streamer.read(self.index)

    def share(self) -> torch.Tensor:
        """Returns the weight on the host, for a state dict."""
        return self.streamer.share(self.index)


class WeightCopy(_Weight):
    """Values that are in no slot: those that a weight had earlier, or that replace one, or a cast of one.

    Until its weight changes, a cast is computed anew at each use. So autograd can save it without taking memory.
    """

    def __init__(self, name: str, like: torch.Tensor, values: torch.Tensor | Expression, device: torch.device) -> None:
        super().__init__(name, like)
        self._values = values
        self._device = device
        if isinstance(values, Expression):
            self._version = version_of(values.weight.like)
            values.weight.deferred.add(self)

    @property
    def device(self) -> torch.device:
        """Where the values wait."""
        return torch.device("cpu") if isinstance(self._values, Expression) else self._values.device

    def _is_stale(self) -> bool:
        """Whether the weight was written to without `before_write`, as through a state dict."""
        return isinstance(self._values, Expression) and version_of(self._values.weight.like) != self._version

    def _current(self) -> torch.Tensor | Expression:
        if self._is_stale():
            raise RuntimeError(
                f"The offloaded weight {self.name!r} was modified by an inplace operation, while a cast or an earlier "
                "view of it was still needed, as by a backward."
            )
        return self._values

    @property
    def origin(self) -> StreamedWeight | None:
        return self._values.weight.origin if isinstance(self._values, Expression) else None

    def on_device(self, writing: bool) -> torch.Tensor:
        values = self._current()
        if isinstance(values, Expression):
            values = torch.Tensor.to(values.select(values.weight.on_device(writing=False)), self.like.dtype)
        values = to(values, self._device)
        if writing:
            with torch.inference_mode(False):
                self._values = values = values.clone() if values.is_inference() else values
        return values

    def read(self) -> torch.Tensor:
        if isinstance(values := self._current(), Expression):
            return values.select(values.weight.read()).to(self.like.dtype, copy=True)
        return to(values, "cpu")

    share = read

    def take_values(self) -> None:
        if not self._is_stale():
            self._values = self.read()
