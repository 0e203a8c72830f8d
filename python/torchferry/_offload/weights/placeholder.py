"""The placeholder that takes a streamed weight's place outside its block's call.

It has no memory. Each operation on it borrows the weight for itself. Its views are placeholders too, and in a forward
that trains so are its casts, so that autograd keeps no weight on the device that a parent module has used directly.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.dynamo import hidden_from_compiler
from torchferry._adapters.torch.tensors import (
    NO_TORCH_FUNCTION,
    TO_COPY,
    DisableTorchFunctionSubclass,
    copy_signs,
    make_subclass,
    set_tensor_data,
    tree_map_only,
    wait_for_collective,
    written_arguments,
)
from torchferry._offload.weights import parts
from torchferry._offload.weights.by_rows import BY_ROWS, is_by_rows
from torchferry._offload.weights.weight import Expression, StreamedWeight, WeightCopy
from torchferry._transfer.to import to

aten = torch.ops.aten
CPU = torch.device("cpu")

NO_MEMORY = "An offloaded weight has no memory outside its block's call. Clone it first."


class OffloadedWeight(torch.Tensor):
    """The placeholder for a weight, or for a view of one."""

    _ferry_value: Expression
    _ferry_class: type[torch.Tensor] | None = None  # the user's subclass, if the weight has one
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries make the replacement for a parameter by calling its type."""
        return (cls._ferry_class or nn.Parameter)(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        """As in torch, it has a version counter of its own."""
        return _tie(without_memory(self, OffloadedWeight, self.device), self._ferry_value)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values.device != self.device:
            raise RuntimeError("An offloaded weight cannot be moved. Call torchferry.restore(model) first.")
        self._ferry_rebind(parts.plain(values))

    def data_ptr(self) -> int:
        raise NotImplementedError(NO_MEMORY)  # libraries take this class of error for a tensor without storage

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

    def on_host(self) -> torch.Tensor:
        return self._ferry_value.select(self._ferry_value.base.read())

    def cast_in_place(self, dtype: torch.dtype) -> None:
        weight = self._ferry_value.base
        if isinstance(weight, StreamedWeight) and id(self) not in weight.views:
            leave_values_to_views(weight)
            weight.streamer.cast(weight.index, dtype)
            weight.casts.append(dtype)
            set_placeholder_dtype(weight, dtype)
        else:
            self._ferry_rebind(self.on_host().to(dtype))

    def _ferry_rebind(self, values: torch.Tensor) -> None:
        """Does `self.data = values`. As in torch, earlier views keep the old values."""
        weight = self._ferry_value.base
        if isinstance(values, OffloadedWeight) and values._ferry_value == self._ferry_value:
            return  # `weight.data += ...` ends by assigning the weight to itself
        if isinstance(values, OffloadedWeight) and isinstance(other := values._ferry_value.base, StreamedWeight):
            if isinstance(weight, StreamedWeight) and other.streamer is not weight.streamer:
                raise RuntimeError("Two offloaded models cannot share a weight. Assign a clone of it.")
            return self._become(values, values._ferry_value)
        if values.shape != self.shape:  # it no longer fits its place in the slots
            return self._own_values(values.clone())
        like = self._ferry_value.select(weight.like)
        values = torch.empty_like(like, device=CPU, dtype=values.dtype).copy_(values.to(CPU))
        if not isinstance(weight, StreamedWeight) or id(self) in weight.views:
            return self._own_values(values)
        leave_values_to_views(weight)
        weight.streamer.replace(weight.index, values)
        set_placeholder_dtype(weight, values.dtype)

    def _own_values(self, values: torch.Tensor) -> None:
        self._become(values, Expression(_copy_of(self._ferry_value.base.name, values, self.device)))

    def _become(self, like: torch.Tensor, value: Expression) -> None:
        """Leaves its weight, and becomes a view of another."""
        weight = self._ferry_value.base
        if isinstance(weight, StreamedWeight):
            weight.views.pop(id(self), None)
            weight.placeholders = [other for other in weight.placeholders if other is not self]
            weight.unit.release(self)
        set_tensor_data(self, without_memory(like, OffloadedWeight, self.device))
        _tie(self, value)

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.on_host().clone().numpy(force=True) if force or self.is_cpu else super().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        name = self._ferry_value.base.name
        return f"OffloadedWeight({name!r}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real_form(self, lambda part: part.on_host().clone(), CPU).__reduce_ex__(protocol)

    @classmethod
    @hidden_from_compiler
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, `to` and `reshape` arrive undecomposed, and need not be views
        if args and isinstance(first := args[0], OffloadedWeight):
            weight = first._ferry_value.base
            if func is aten.detach_.default:
                return first
            if func is aten.set_.source_Tensor and args[1].device == first.device:  # as parametrizations do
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
                value = Expression(WeightCopy(weight.name, like, first._ferry_value, first.device))
                return _tie(without_memory(like, OffloadedWeight, first.device), value)
            if func is aten.copy_.default and isinstance(weight, StreamedWeight) and _fills(first, args[1]):
                values = args[1].on_host().clone() if isinstance(args[1], OffloadedWeight) else parts.plain(args[1])
                weight.streamer.write(weight.index, to(values, CPU))
                return first
        if func in BY_ROWS and (result := BY_ROWS[func](func, args, kwargs)) is not NotImplemented:
            return result
        if func.namespace == "c10d":
            return _run_collective(func, args, kwargs)
        if (result := _empty_result(func, args, kwargs)) is not None:
            return result
        return _run_on_device(func, args, kwargs)


def real_form(tensor: torch.Tensor, values_of: Callable[[OffloadedWeight], torch.Tensor], device: torch.device) -> Any:
    """A tensor on `device` of the user's own class, with `values_of` each placeholder in it."""

    def replace(part: torch.Tensor) -> torch.Tensor:
        if isinstance(part, OffloadedWeight):
            return part.with_own_class(values_of(part))
        return part if part.device == device else make_subclass(type(part), to(parts.plain(part), device))

    return parts.map_parts(tensor, replace, device)


def without_memory(like: torch.Tensor, cls: type[torch.Tensor], device: torch.device) -> torch.Tensor:
    placeholder = parts.empty_wrapper(like, cls, device)
    _C.forbid_memory(placeholder, NO_MEMORY)
    copy_signs(placeholder, like)
    return placeholder


def _copy_of(name: str, values: torch.Tensor, device: torch.device) -> WeightCopy:
    return WeightCopy(name, torch.empty_like(values, device="meta"), values, device)


def tie_to_copy(placeholder: torch.Tensor, name: str, values: torch.Tensor) -> torch.Tensor:
    """Makes `values`, which may be on the host, the placeholder's own."""
    return _tie(placeholder, Expression(_copy_of(name, values, placeholder.device)))


def _tie(view: torch.Tensor, value: Expression) -> torch.Tensor:
    vars(view)[parts.VALUE] = value
    if isinstance(value.base, StreamedWeight):
        value.base.views[id(view)] = view
    return view


def leave_values_to_views(weight: StreamedWeight) -> None:
    """Makes the weight's views those of a copy. In torch they keep the old memory when a parameter gets other data."""
    if views := list(weight.views.values()):
        former = _copy_of(weight.name, weight.read().to(weight.like.dtype, copy=True), weight.unit.device)
        for view in views:
            _tie(view, Expression(former, view._ferry_value.views))
        weight.views.clear()


def set_placeholder_dtype(weight: StreamedWeight, dtype: torch.dtype) -> None:
    set_tensor_data(weight.like, weight.like.to(dtype))
    for placeholder in weight.placeholders:
        if placeholder.dtype != dtype:
            set_tensor_data(placeholder, without_memory(weight.like, OffloadedWeight, placeholder.device))


def _fills(placeholder: OffloadedWeight, values: object) -> bool:
    return isinstance(values, torch.Tensor) and values.shape == placeholder.shape and not placeholder._ferry_value.views


def _is_idle_expert(weight: StreamedWeight) -> bool:
    """Whether its expert is being called with no tokens."""
    return weight.unit.access == _C.Access.EXPERTS and weight.unit.scope.tensors is not None


def _may_defer_cast(placeholder: OffloadedWeight, options: dict[str, Any]) -> bool:
    """Whether a copy with these options is a mere cast, which autograd may go on to save, or no slot holds."""
    origin = placeholder._ferry_value.base
    return (
        options.get("dtype") not in (None, placeholder.dtype)
        and options.get("device") in (None, placeholder.device)
        and options.get("memory_format") in (None, torch.preserve_format)
        and isinstance(origin, StreamedWeight)
        and ((torch.is_grad_enabled() and origin.trains) or is_by_rows(origin) or _is_idle_expert(origin))
        and origin.streamer.is_running()
    )


def _view(func: Any, base: OffloadedWeight, args: Any, kwargs: Any) -> Any:
    """Returns the view as another placeholder. Nothing is fetched, and a write through it reaches the weight."""
    weight, views = value = base._ferry_value

    def make(like: torch.Tensor, *view: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return _tie(without_memory(like, OffloadedWeight, base.device), Expression(weight, views + view))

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


def _empty_result(func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """The result, if an empty operand leaves it with no elements. No weight has to be fetched for that."""
    has_empty_operand = any(type(one) is torch.Tensor and one.numel() == 0 for one in args)
    if not has_empty_operand or func.namespace != "aten" or any(True for _ in written_arguments(func, args, kwargs)):
        return None
    zeros = partial(
        _map_operands, replace=lambda one: torch.zeros((), dtype=one.dtype, device=one.device).expand(one.shape)
    )
    result = func(*zeros(args), **{name: zeros(value) for name, value in kwargs.items()})
    return result if isinstance(result, torch.Tensor) and result.numel() == 0 else None


def _run_on_device(func: Any, args: Any, kwargs: Any) -> Any:
    operands: list[OffloadedWeight] = []
    written: list[OffloadedWeight] = []
    _map_operands([args, *kwargs.values()], operands.append)
    _map_operands(list(written_arguments(func, args, kwargs)), written.append)

    def run() -> Any:
        def fetch(operand: OffloadedWeight, writing: bool = False) -> torch.Tensor:
            return operand._ferry_value.select(operand._ferry_value.base.on_device(writing))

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
        if (origin := operand._ferry_value.base.origin) is not None:
            units.setdefault(origin.streamer, set()).add(origin.unit.number)
    call: Callable[[], Any] = run
    for streamer, wanted in units.items():
        call = partial(streamer.with_weights, sorted(wanted), call, None, None)
    return call()
