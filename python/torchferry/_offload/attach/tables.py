"""The tables in which the modules of an offloaded model hold their tensors."""

import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.modules import TABLES
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.weights import parts
from torchferry._offload.weights.classes import keep_on_host
from torchferry._offload.weights.placeholder import CPU
from torchferry._offload.weights.unit import Scope


class TensorTable(dict[str, Any]):
    """A module's `_parameters` or `_buffers`."""

    def __init__(self, tensors: dict[str, Any], attachment: Attachment) -> None:
        super().__init__(tensors)
        self.attachment = attachment
        self.positions: dict[str, tuple[Scope, int]] = {}  # of the tensors that can be lent
        self._original = tensors
        self._first_ids = {name: id(one) for name, one in tensors.items() if isinstance(one, nn.Parameter)}

    def find_positions(self) -> None:
        known = self.attachment.positions
        self.positions = {name: known[id(tensor)] for name, tensor in dict.items(self) if id(tensor) in known}
        if self.positions:
            self.__class__ = _LendingTable

    def update_original(self) -> None:
        """Gives the table that this one has replaced the present tensors."""
        self._original.clear()
        self._original.update(dict.items(self))

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and _C.is_lent(value):
            value = self._lasting_form(value)
        elif self._first_ids.get(name) in self.attachment.streamed and self._is_new_quantized_weight(value):
            # Merging a LoRA replaces every quantized weight, and the device cannot hold them all.
            for ids in (self.attachment.with_parts, self.attachment.streamed):
                ids.add(id(value))
                weakref.finalize(value, ids.discard, id(value))
            keep_on_host(name, value)
        super().__setitem__(name, value)
        self.find_positions()

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def _lasting_form(self, lent: torch.Tensor) -> torch.Tensor:
        """A forward that ties weights must store the parameter, which outlasts the loan. A view gets its own memory."""
        for unit in self.attachment.units:
            for member, form in zip(unit.members, unit.scope.tensors or (), strict=False):
                if form is lent:
                    return member.tensor
        if _C.is_temporary(lent):
            lent.data = lent.data.clone()
        return lent

    def _is_new_quantized_weight(self, value: Any) -> bool:
        device = self.attachment.device
        is_frozen = isinstance(value, torch.Tensor) and not value.requires_grad
        return is_frozen and device != CPU and parts.splits(value, device) and bool(parts.inner_tensors(value))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "An offloaded model cannot be copied or pickled. Save its state_dict(), or call torchferry.restore(model)."
        )


class _LendingTable(TensorTable):
    """One with streamed tensors. A thread that has borrowed one gets the real tensor, and any other the placeholder."""

    def __getitem__(self, name: str) -> Any:
        position = self.positions.get(name)
        if position is not None and position[0].tensors is not None:
            return position[0].tensors[position[1]]
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> list[Any]:  # type: ignore[override]
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        return [(name, self[name]) for name in self]


def tensors_in(module: nn.Module, recurse: bool = True) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    for inner in module.modules() if recurse else [module]:
        for table in (vars(inner)[name] for name in TABLES):
            yield from ((table, name, tensor) for name, tensor in dict.items(table) if tensor is not None)
