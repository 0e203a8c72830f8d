"""The two forms of a streamed parameter: a placeholder outside its block's call, and a lent weight inside it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from torchferry import _C
from torchferry import _private_torch as private
from torchferry._offload.weight import LooseWeight, Weight

aten = torch.ops.aten


class Source(NamedTuple):
    weight: Weight
    views: tuple[
        Callable[[torch.Tensor], torch.Tensor], ...
    ] = ()  # applied in turn, they make this tensor from the weight

    def select(self, whole: torch.Tensor) -> torch.Tensor:
        for view in self.views:
            whole = view(whole)
        return whole


class _Watched(nn.Parameter):
    """A weight that notices writes through `.data`, which torch's version counter does not."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values.shape != self.shape or values.dtype != self.dtype or values.device != self.device:
            raise RuntimeError(
                "The shape, dtype and device of an offloaded weight are fixed. Call torchferry.restore(model) first."
            )
        self._rebind(values)

    def _rebind(self, values: torch.Tensor) -> None:
        """Does `self.data = values`. As in torch, earlier views keep the old values."""
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


class LentWeight(_Watched):
    """A weight in a slot: ordinary device memory, for the length of a block's call."""

    def _rebind(self, values: torch.Tensor) -> None:
        private.set_tensor_data(self, values.clone() if isinstance(values, OffloadedWeight) else values)
        torch.autograd.graph.increment_version(self)  # its loan writes it back


class OffloadedWeight(_Watched):
    """The placeholder for a weight, or for a view of one, that is off its device. Any operation fetches the weight."""

    _ferry_source: Source

    @staticmethod
    def like(meta: torch.Tensor, device: torch.device) -> "OffloadedWeight":
        with torch.inference_mode(False):  # or it could not be a view of a parameter
            placeholder = private.make_wrapper_subclass(
                OffloadedWeight, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
            )
        _C.forbid_memory(placeholder, "An offloaded weight has no memory outside its module's call. Clone it first.")
        return placeholder

    def view_of(self, source: Source) -> None:
        self._ferry_source = source
        source.weight.views[id(self)] = self

    def _rebind(self, values: torch.Tensor) -> None:
        weight = self._ferry_source.weight
        if isinstance(values, OffloadedWeight) and values._ferry_source == self._ferry_source:
            return  # `weight.data += ...` ends by assigning the weight to itself
        values = values.detach().to("cpu", copy=True)
        if weight.views.pop(id(self), None) is not None:
            self.view_of(
                Source(LooseWeight(weight.name, torch.empty_like(self, device="cpu").copy_(values), self.device))
            )
            return
        weight.require_writable()
        if views := list(weight.views.values()):
            former = LooseWeight(weight.name, weight.read().clone(), self.device)
            weight.views.clear()
            for view in views:
                view.view_of(Source(former, view._ferry_source.views))
        weight.replace(values)

    def on_host(self) -> torch.Tensor:
        return self._ferry_source.select(self._ferry_source.weight.read())

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.on_host().clone().numpy(force=True) if force or self.is_cpu else super().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        name = self._ferry_source.weight.name
        return f"OffloadedWeight({name!r}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.on_host().clone(), self.requires_grad).__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], cls) else None
        if func.is_view and (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
            return parts  # in inference mode, `to` and `reshape` arrive undecomposed, and need not be views
        if first is not None:
            if func is aten.detach_.default:
                return first
            if torch.Tag.inplace_view in func.tags:
                raise RuntimeError(f"{func} cannot reshape {first!r}. Call torchferry.restore(model) first.")
            if func.is_view:
                return _view(func, first, args[1:], kwargs)
            if func is private.TO_COPY and kwargs.get("device") == torch.device("cpu"):
                return func(first.on_host(), **kwargs)
            if func is aten.copy_.default and args[1].shape == first.shape and not first._ferry_source.views:
                first._ferry_source.weight.write(args[1])
                return first
        return _run_on_device(func, args, kwargs)


def _view(func: Any, base: OffloadedWeight, args: Any, kwargs: Any) -> Any:
    """Returns the view as another placeholder. Nothing is fetched, and a write through it reaches the weight."""
    weight, views = source = base._ferry_source

    def make(meta: torch.Tensor, *view: Callable[[torch.Tensor], torch.Tensor]) -> OffloadedWeight:
        result = OffloadedWeight.like(meta, base.device)
        result.view_of(Source(weight, views + view))
        return result

    def part(index: int) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda whole: func(whole, *args, **kwargs)[index]

    if func in (aten.detach.default, aten.alias.default):
        return make(base)
    shaped = func(source.select(weight.like), *args, **kwargs)
    if isinstance(shaped, torch.Tensor):
        return make(shaped, lambda whole: func(whole, *args, **kwargs))
    return [make(meta, part(index)) for index, meta in enumerate(shaped)]


def _placeholders_in(tree: Any) -> list[OffloadedWeight]:
    return [leaf for leaf in private.tree_leaves(tree) if isinstance(leaf, OffloadedWeight)]


def _run_on_device(func: Any, args: Any, kwargs: Any) -> Any:
    operands = _placeholders_in((args, kwargs))
    weights = [operand._ferry_source.weight for operand in operands]
    written = _placeholders_in(list(private.written_arguments(func, args, kwargs)))
    for operand in written:
        operand._ferry_source.weight.require_writable()
    with contextlib.ExitStack() as loans:
        lent = {weight: loans.enter_context(weight.on_device(weights)) for weight in dict.fromkeys(weights)}
        real = {id(operand): operand._ferry_source.select(lent[operand._ferry_source.weight]()) for operand in operands}

        def substitute(operand: OffloadedWeight) -> torch.Tensor:
            return real[id(operand)]

        try:
            result = func(
                *private.tree_map_only(OffloadedWeight, substitute, args),
                **private.tree_map_only(OffloadedWeight, substitute, kwargs),
            )
            if written:
                wrappers = {id(real[id(operand)]): operand for operand in written}
                result = private.tree_map_only(torch.Tensor, lambda tensor: wrappers.get(id(tensor), tensor), result)
        finally:
            real.clear()  # Note [Escaped weights]
            for operand in written:  # torch does not count writes made inside __torch_dispatch__
                torch.autograd.graph.increment_version(lent[operand._ferry_source.weight]())
    return result
