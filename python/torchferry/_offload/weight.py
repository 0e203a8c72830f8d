"""The interface through which a placeholder reads, writes and borrows its values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from torchferry import _private_torch as private
from torchferry._move import to

Lent = Callable[[], torch.Tensor]  # a getter, because a tensor that outlives its loan has to be copied


class Weight(Protocol):
    name: str
    like: torch.Tensor  # on meta
    views: WeakValueDictionary[int, Any]  # its placeholders other than parameters, by id

    def read(self) -> torch.Tensor:
        """Returns the values on the host. The caller must not change them."""

    def write(self, values: torch.Tensor) -> None: ...

    def replace(self, values: torch.Tensor) -> None:
        """Like `write`, but an earlier state dict keeps the old values."""

    def require_writable(self) -> None: ...

    def on_device(self, others: Sequence["Weight"]) -> contextlib.AbstractContextManager[Lent]:
        """Lends this weight. `others` belong to the same operation, and are borrowed in the same loan."""


class LooseWeight:
    """Values on the host that belong to no model, such as those that a parameter had before its `data` was set."""

    def __init__(self, name: str, values: torch.Tensor, device: torch.device) -> None:
        self.name = name
        self.like = torch.empty_like(values, device="meta")
        self.views: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._values = values
        self._device = device

    def read(self) -> torch.Tensor:
        return self._values

    def write(self, values: torch.Tensor) -> None:
        self._values = torch.empty_like(self._values).copy_(values)

    replace = write

    def require_writable(self) -> None:
        pass

    @contextlib.contextmanager
    def on_device(self, others: Sequence[Weight]) -> Iterator[Lent]:
        with torch.inference_mode(False):
            tensor = to(self._values.clone(), self._device)
        yield lambda: tensor
        if private.version_of(tensor):
            self.write(tensor)
