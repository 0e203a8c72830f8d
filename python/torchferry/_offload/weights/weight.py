"""The values behind a placeholder: a base, and views of it."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from torchferry._offload.weights.unit import Unit
from torchferry._transfer.to import to


class Expression(NamedTuple):
    base: "StreamedWeight | WeightCopy"
    views: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        for view in self.views:
            whole = view(whole)
        return whole


class StreamedWeight:
    """A weight in the streamer's store, which owns its values and its casts."""

    def __init__(
        self, name: str, like: torch.Tensor, unit: Unit, index: int, cls: type[torch.Tensor], trains: bool
    ) -> None:
        self.name = name
        self.like = like  # on meta; it has the weight's version counter
        self.streamer = unit.streamer
        self.unit = unit
        self.index = index
        self.cls = cls  # of its real tensors
        self.trains = trains  # whether its model does
        self.revision_in_checkpoint: int | None = None  # None once it may differ from there unseen
        self.casts: list[torch.dtype] = []  # that the model has been through since it was attached
        self.placeholders: list[torch.Tensor] = []  # those that modules hold
        self.views: WeakValueDictionary[int, Any] = WeakValueDictionary()  # all its other placeholders, by id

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
        self.revision_in_checkpoint = None
        return self.streamer.share(self.index)

    def is_as_in_checkpoint(self) -> bool:
        return self.revision_in_checkpoint == self.streamer.revision(self.index)


class WeightCopy:
    """Values that are in no slot: those that a weight had earlier, or that replace one, or a cast of one.

    A cast is computed anew at each use, so autograd can save it without taking memory.
    """

    def __init__(self, name: str, like: torch.Tensor, values: torch.Tensor | Expression, device: torch.device) -> None:
        self.name = name
        self.like = like  # on meta
        self._values = values
        self._device = device
        self._revision = self._revision_of_origin()

    @property
    def device(self) -> torch.device:
        """Where the values wait."""
        return torch.device("cpu") if isinstance(self._values, Expression) else self._values.device

    @property
    def origin(self) -> StreamedWeight | None:
        return self._values.base.origin if isinstance(self._values, Expression) else None

    @property
    def cast_of(self) -> Expression | None:
        return values if isinstance(values := self._current(), Expression) else None

    def on_device(self, writing: bool) -> torch.Tensor:
        values = self._current()
        if isinstance(values, Expression):
            values = torch.Tensor.to(values.select(values.base.on_device(writing=False)), self.like.dtype)
        values = to(values, self._device)
        if writing:
            with torch.inference_mode(False):
                self._values = values = values.clone() if values.is_inference() else values
        return values

    def read(self) -> torch.Tensor:
        if isinstance(values := self._current(), Expression):
            return values.select(values.base.read()).to(self.like.dtype, copy=True)
        return to(values, "cpu")

    share = read

    def _revision_of_origin(self) -> int | None:
        return None if self.origin is None else self.origin.streamer.revision(self.origin.index)

    def _current(self) -> torch.Tensor | Expression:
        if self.origin is not None and self._revision_of_origin() != self._revision:
            raise RuntimeError(
                f"The offloaded weight {self.name!r} was modified by an inplace operation, while a cast of it was "
                "still needed, as by a backward."
            )
        return self._values
