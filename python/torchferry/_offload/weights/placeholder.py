"""The two forms of a streamed weight: a placeholder without memory, and the real tensor that is lent to its block.

Note [Training]
Autograd keeps the weights that a backward will need, but a slot is refilled long before then. So a call that a backward
will pass through sees only placeholders. Their views and casts are placeholders too, and those are what autograd keeps.
Each operation of the backward then borrows its weights again, on autograd's thread and stream.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.tensors import (
    NO_TORCH_FUNCTION,
    TO_COPY,
    DisableTorchFunctionSubclass,
    make_subclass,
    set_tensor_data,
    tree_map_only,
    wait_for_collective,
    written_arguments,
)
from torchferry._offload.weights import parts
from torchferry._offload.weights.weight import Expression, StreamedWeight, WeightCopy
from torchferry._transfer.to import to

aten = torch.ops.aten
CPU = torch.device("cpu")


class _Watched(torch.Tensor):
    """A weight that notices writes through `.data`, which torch's version counter does not."""

    _ferry_value: Expression
    _ferry_class: type[torch.Tensor] | None = None  # the user's subclass, if the weight has one
    __torch_function__ = NO_TORCH_FUNCTION

    @property
    def data(self) -> torch.Tensor:
        # A placeholder sees writes in `__torch_dispatch__`, so its `data` has its own version counter, as in torch.
        if isinstance(self, OffloadedWeight):
            return _tie(without_memory(self, OffloadedWeight, self.device), self._ferry_value)
        return parts.plain(self)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values.device != self.device:
            raise RuntimeError("An offloaded weight cannot be moved. Call torchferry.restore(model) first.")
        self._ferry_rebind(parts.plain(values))

    def _ferry_rebind(self, values: torch.Tensor) -> None:
        """Does `self.data = values`. As in torch, earlier views keep the old values."""
        raise NotImplementedError

    def with_own_class(self, values: torch.Tensor) -> torch.Tensor:
        """`values` as the kind of tensor that this one was before it was offloaded."""
        cls = self._ferry_class or (nn.Parameter if isinstance(self, nn.Parameter) else torch.Tensor)
        with torch.inference_mode(False):
            result = make_subclass(cls, values, self.requires_grad)
        if not values.is_inference():
            _C.share_version(result, values)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        result = memo[id(self)] = self.with_own_class(self.data.clone())
        vars(result).update(copy.deepcopy(parts.own_attributes(self), memo))
        return result


class LentWeight(_Watched):
    """A weight in a slot: ordinary device memory, for the length of a block's call. Its loan writes changes back."""

    def _ferry_rebind(self, values: torch.Tensor) -> None:
        weight = self._ferry_value.weight
        if values.shape != self.shape:
            raise RuntimeError(f"The offloaded weight {weight.name!r} cannot change its shape inside a forward.")
        set_tensor_data(self, values.clone() if isinstance(values, OffloadedWeight) else values)
        if isinstance(weight, StreamedWeight) and weight.lent(exposed_only=False) is self:
            _set_placeholder_dtype(weight, values.dtype)


class OffloadedWeight(_Watched):
    """The placeholder for a weight, or for a view of one, that is off its device. Any operation fetches the weight."""

    def on_host(self) -> torch.Tensor:
        return self._ferry_value.select(self._ferry_value.weight.read())

    def cast_in_place(self, dtype: torch.dtype) -> None:
        weight = self._ferry_value.weight
        if isinstance(weight, StreamedWeight) and id(self) not in weight.views:
            earlier = self.dtype
            _leave_values_to_views(weight, self.device)
            if dtype.itemsize > earlier.itemsize:
                weight.widened_from = weight.widened_from or earlier
            elif dtype not in (earlier, weight.widened_from):
                weight.before_write()
            weight.streamer.cast(weight.index, dtype)
            _set_placeholder_dtype(weight, dtype)
        else:
            self._ferry_rebind(self.on_host().to(dtype))

    def _ferry_rebind(self, values: torch.Tensor) -> None:
        weight = self._ferry_value.weight
        if isinstance(values, OffloadedWeight) and values._ferry_value == self._ferry_value:
            return  # `weight.data += ...` ends by assigning the weight to itself
        if values.shape != self.shape:  # it no longer fits its place in the slots
            return self._own_values(values.clone())
        like = self._ferry_value.select(weight.like)
        values = torch.empty_like(like, device=CPU, dtype=values.dtype).copy_(values.to(CPU))
        if id(self) in weight.views:
            return self._own_values(values)
        assert isinstance(weight, StreamedWeight)
        _leave_values_to_views(weight, self.device)
        weight.before_write()
        weight.streamer.replace(weight.index, values)
        _set_placeholder_dtype(weight, values.dtype)

    def _own_values(self, values: torch.Tensor) -> None:
        weight = self._ferry_value.weight
        weight.views.pop(id(self), None)
        if isinstance(weight, StreamedWeight):
            weight.placeholders = [other for other in weight.placeholders if other is not self]
        set_tensor_data(self, without_memory(values, OffloadedWeight, self.device))
        tie_to_copy(self, weight.name, values)

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.on_host().clone().numpy(force=True) if force or self.is_cpu else super().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        name = self._ferry_value.weight.name
        return f"OffloadedWeight({name!r}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real_form(self, lambda part: part.on_host().clone(), CPU).__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, `to` and `reshape` arrive undecomposed, and need not be views
        if args and isinstance(first := args[0], OffloadedWeight):
            weight = first._ferry_value.weight
            if func is aten.detach_.default:
                return first
            if func is aten.set_.source_Tensor and args[1].device == first.device:  # as parametrizations do
                weight.before_write()
                first._ferry_rebind(args[1])
                return first
            if torch.Tag.inplace_view in func.tags:
                raise RuntimeError(f"{func} cannot reshape {first!r}. Call torchferry.restore(model) first.")
            if func.is_view:
                return _view(func, first, args[1:], kwargs)
            if func is TO_COPY and kwargs.get("device") == CPU and not first.is_cpu:
                return func(first.on_host(), **kwargs)
            if func is TO_COPY and _may_defer_cast(first, kwargs):
                like = torch.empty_like(first._ferry_value.select(weight.like), dtype=kwargs["dtype"])
                value = Expression(WeightCopy(weight.name, like, first._ferry_value, first.device), like.dtype)
                return _tie(without_memory(like, OffloadedWeight, first.device), value)
            if func is aten.copy_.default and isinstance(weight, StreamedWeight) and _fills(first, args[1]):
                values = args[1].on_host().clone() if isinstance(args[1], OffloadedWeight) else parts.plain(args[1])
                weight.before_write()
                weight.streamer.write(weight.index, to(values, CPU))
                return first
        if func.namespace == "c10d":
            return _run_collective(func, args, kwargs)
        return _run_on_device(func, args, kwargs)


def lent_form(part: torch.Tensor) -> torch.Tensor:
    """The real tensor for a module's placeholder, if this thread is running its block. Otherwise `part` itself."""
    if not isinstance(part, OffloadedWeight):
        return part
    weight, _, views = part._ferry_value
    if views or not isinstance(weight, StreamedWeight) or (lent := weight.lent(exposed_only=True)) is None:
        return part
    if not vars(lent):
        vars(lent).update(vars(part))
    return lent


def real_form(tensor: torch.Tensor, values_of: Callable[[OffloadedWeight], torch.Tensor], device: torch.device) -> Any:
    """A tensor on `device` of the user's own class, with `values_of` each placeholder in it."""

    def replace(part: torch.Tensor) -> torch.Tensor:
        if isinstance(part, OffloadedWeight):
            return part.with_own_class(values_of(part))
        return part if part.device == device else make_subclass(type(part), to(parts.plain(part), device))

    return parts.map_parts(tensor, replace, device)


def without_memory(like: torch.Tensor, cls: type[torch.Tensor], device: torch.device) -> torch.Tensor:
    placeholder = parts.empty_wrapper(like, cls, device)
    _C.forbid_memory(
        placeholder, "An offloaded weight has no memory outside its module's call, nor in training. Clone it first."
    )
    return placeholder


def tie_to_copy(placeholder: torch.Tensor, name: str, values: torch.Tensor) -> torch.Tensor:
    """Makes `values`, which may be on the host, the placeholder's own."""
    weight = WeightCopy(name, torch.empty_like(values, device="meta"), values, placeholder.device)
    return _tie(placeholder, Expression(weight, values.dtype))


def _tie(view: torch.Tensor, value: Expression) -> torch.Tensor:
    vars(view)[parts.VALUE] = value
    value.weight.views[id(view)] = view
    return view


def _leave_values_to_views(weight: StreamedWeight, device: torch.device) -> None:
    """Makes the weight's views those of a copy. In torch they keep the old memory when a parameter gets other data."""
    if views := list(weight.views.values()):
        former = WeightCopy(weight.name, torch.empty_like(weight.like), Expression(weight, weight.like.dtype), device)
        weight.views.clear()
        for view in views:
            _tie(view, view._ferry_value._replace(weight=former))


def _set_placeholder_dtype(weight: StreamedWeight, dtype: torch.dtype) -> None:
    set_tensor_data(weight.like, weight.like.to(dtype))
    for placeholder in weight.placeholders:
        if placeholder.dtype != dtype:
            vars(placeholder)[parts.VALUE] = Expression(weight, dtype)
            set_tensor_data(placeholder, without_memory(weight.like, OffloadedWeight, placeholder.device))


def _fills(placeholder: OffloadedWeight, values: object) -> bool:
    return isinstance(values, torch.Tensor) and values.shape == placeholder.shape and placeholder._ferry_value.is_whole


def _may_defer_cast(placeholder: OffloadedWeight, options: dict[str, Any]) -> bool:
    """Whether a copy with these options is a mere cast, which autograd may go on to save: Note [Training]."""
    origin = placeholder._ferry_value.weight.origin
    return (
        options.get("dtype") not in (None, placeholder.dtype)
        and options.get("device") in (None, placeholder.device)
        and options.get("memory_format") in (None, torch.preserve_format)
        and origin is not None
        and origin.may_be_saved()
    )


def _view(func: Any, base: OffloadedWeight, args: Any, kwargs: Any) -> Any:
    """Returns the view as another placeholder. Nothing is fetched, and a write through it reaches the weight."""
    weight, dtype, views = value = base._ferry_value

    def make(like: torch.Tensor, *view: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return _tie(without_memory(like, OffloadedWeight, base.device), Expression(weight, dtype, views + view))

    def part(index: int) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda whole: func(whole, *args, **kwargs)[index]

    if func in (aten.detach.default, aten.alias.default):
        return make(base)
    shaped = func(value.select(weight.like), *args, **kwargs)
    if isinstance(shaped, torch.Tensor):
        return make(shaped, lambda whole: func(whole, *args, **kwargs))
    return [make(like, part(index)) for index, like in enumerate(shaped)]


def _map_operands(value: Any, replace: Callable[[OffloadedWeight], Any]) -> Any:
    if isinstance(value, OffloadedWeight):
        return replace(value)
    return [_map_operands(item, replace) for item in value] if type(value) in (list, tuple) else value


def _run_collective(func: Any, args: Any, kwargs: Any) -> Any:
    """A collective, such as DDP's first broadcast, does not declare what it writes, and would outlast a loan."""
    clones: dict[OffloadedWeight, torch.Tensor] = {}
    result = func(*_map_operands(args, lambda operand: clones.setdefault(operand, operand.clone())), **kwargs)
    wait_for_collective(result)
    for operand, clone in clones.items():
        if not torch.equal(operand, clone):
            operand.copy_(clone)
    return result


def _run_on_device(func: Any, args: Any, kwargs: Any) -> Any:
    operands: list[OffloadedWeight] = []
    written: list[OffloadedWeight] = []
    _map_operands([args, *kwargs.values()], operands.append)
    _map_operands(list(written_arguments(func, args, kwargs)), written.append)
    for operand in written:
        operand._ferry_value.weight.before_write()

    def run() -> Any:
        def fetch(operand: OffloadedWeight, writing: bool = False) -> torch.Tensor:
            return operand._ferry_value.select(operand._ferry_value.weight.on_device(writing))

        with DisableTorchFunctionSubclass():
            targets = {id(operand): fetch(operand, writing=True) for operand in written}
            real = partial(_map_operands, replace=lambda one: targets[id(one)] if id(one) in targets else fetch(one))
            result = func(*real(args), **{name: real(value) for name, value in kwargs.items()})
        if not written:
            return result
        placeholders = {id(targets[id(operand)]): operand for operand in written}
        return tree_map_only(torch.Tensor, lambda tensor: placeholders.get(id(tensor), tensor), result)

    units: dict[_C.WeightStreamer, set[int]] = {}
    for operand in operands:
        if (origin := operand._ferry_value.weight.origin) is not None:
            units.setdefault(origin.streamer, set()).add(origin.unit)
    call: Callable[[], Any] = run
    for streamer, wanted in units.items():
        call = partial(streamer.with_weights, sorted(wanted), False, call)
    return call()
