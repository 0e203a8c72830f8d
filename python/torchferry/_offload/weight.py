"""The values behind a placeholder: a streamed weight, or a copy that was taken of one."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch

from torchferry import _C
from torchferry._move import to


class Source(NamedTuple):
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
        self.like = like  # on meta
        self.views: WeakValueDictionary[int, Any] = WeakValueDictionary()  # placeholders other than parameters, by id
        self.casts: WeakSet[WeightCopy] = WeakSet()

    def before_write(self) -> None:
        while self.casts:
            self.casts.pop().take_values()


class StreamedWeight(_Weight):
    def __init__(
        self,
        name: str,
        like: torch.Tensor,
        streamer: _C.WeightStreamer,
        unit: int,
        index: int,
        lent_class: type[torch.Tensor],
    ) -> None:
        super().__init__(name, like)
        self.streamer = streamer
        self.unit = unit
        self.index = index
        self.parameters: list[torch.Tensor] = []
        self._lent_class = lent_class

    @property
    def origin(self) -> "StreamedWeight":
        """The weight that must be lent before `on_device`."""
        return self

    def lent(self, direct_only: bool) -> torch.Tensor | None:
        return self.streamer.lent(self.index, self._lent_class, direct_only)

    def on_device(self, writing: bool) -> torch.Tensor:
        tensor = self.lent(direct_only=False)
        assert tensor is not None
        if writing:  # torch does not count writes that are made inside __torch_dispatch__
            torch.autograd.graph.increment_version(tensor)
        return tensor

    def read(self) -> torch.Tensor:
        """Returns the values on the host. The caller must not change them, and must copy them to keep them."""
        return self.streamer.read(self.index)

    def share(self) -> torch.Tensor:
        """Returns the weight on the host, for a state dict."""
        return self.streamer.share(self.index)


class WeightCopy(_Weight):
    """Values that belong to no model: those that a parameter had before its `data` was set, or a cast of a weight.

    A cast is computed anew at each use, so that autograd can save it without keeping it on the device.
    """

    def __init__(self, name: str, like: torch.Tensor, values: torch.Tensor | Source, device: torch.device) -> None:
        super().__init__(name, like)
        self._values = values
        self._device = device
        if isinstance(values, Source):
            values.weight.casts.add(self)

    @property
    def origin(self) -> StreamedWeight | None:
        return self._values.weight.origin if isinstance(self._values, Source) else None

    def on_device(self, writing: bool) -> torch.Tensor:
        values = self._values
        if isinstance(values, Source):
            values = torch.Tensor.to(values.select(values.weight.on_device(writing=False)), self.like.dtype)
        values = to(values, self._device)
        if writing:
            with torch.inference_mode(False):
                self._values = values = values.clone() if values.is_inference() else values
        return values

    def read(self) -> torch.Tensor:
        if isinstance(self._values, Source):
            return self._values.select(self._values.weight.read()).to(self.like.dtype)
        return to(self._values, "cpu")

    share = read

    def take_values(self) -> None:
        """Stops following the weight of which this is a cast."""
        self._values = self.read()
