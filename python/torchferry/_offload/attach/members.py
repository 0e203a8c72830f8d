"""Replacements for members of nn.Module, which the modules of an offloaded model get."""

import copy
import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters import torch_ as private
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.weights import parts
from torchferry._offload.weights.classes import keep_on_host
from torchferry._offload.weights.placeholder import CPU, LentWeight, OffloadedWeight, lent_form, real_form
from torchferry._offload.weights.weight import StreamedWeight, WeightCopy

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of dimensions


class TensorTable(dict[str, Any]):
    """A module's `_parameters` or `_buffers`. The thread that borrowed a weight gets that, and any other gets the
    placeholder."""

    def __init__(self, tensors: dict[str, Any], attachment: Attachment) -> None:
        super().__init__(tensors)
        self.attachment = attachment
        self._first_ids = {name: id(one) for name, one in tensors.items() if isinstance(one, nn.Parameter)}

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        if id(tensor) not in self.attachment.streamed:
            return tensor
        if id(tensor) not in self.attachment.with_parts:
            return lent_form(tensor)
        return parts.map_parts(tensor, lent_form, self.attachment.device)

    def __setitem__(self, name: str, value: Any) -> None:
        # A forward that ties weights must store the parameter, which outlasts the loan.
        weight = value._ferry_source.weight if isinstance(value, LentWeight) else None
        if isinstance(weight, StreamedWeight) and weight.lent(exposed_only=True) is value:
            value = weight.placeholders[0]
        elif self._first_ids.get(name) in self.attachment.streamed and self._is_new_quantized_weight(value):
            # Merging a LoRA replaces every quantized weight, and the device cannot hold them all.
            for ids in (self.attachment.with_parts, self.attachment.streamed):
                ids.add(id(value))
                weakref.finalize(value, ids.discard, id(value))
            keep_on_host(name, value)
        super().__setitem__(name, value)

    def _is_new_quantized_weight(self, value: Any) -> bool:
        device = self.attachment.device
        is_frozen = isinstance(value, torch.Tensor) and not value.requires_grad
        return is_frozen and device != CPU and parts.splits(value, device) and bool(parts.inner_tensors(value))

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> list[Any]:  # type: ignore[override]
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        return [(name, self[name]) for name in self]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "An offloaded model cannot be copied or pickled. Save its state_dict(), or call torchferry.restore(model)."
        )


def _tensors_in(module: nn.Module, recurse: bool = True) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    for inner in module.modules() if recurse else [module]:
        for table in (vars(inner)[name] for name in private.TABLES):
            yield from ((table, name, tensor) for name, tensor in dict.items(table) if tensor is not None)


def _changes_memory_format(function: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.dim() not in _CHANNELS_LAST:
        return False
    probes = {
        one: torch.empty((2,) * tensor.dim(), dtype=tensor.dtype, device=tensor.device, memory_format=one)
        for one in (torch.contiguous_format, _CHANNELS_LAST[tensor.dim()])
        if tensor.is_contiguous(memory_format=one)  # both hold if some sizes are 1
    }
    return bool(probes) and not any(function(probe).is_contiguous(memory_format=one) for one, probe in probes.items())


def convert(
    attachment: Attachment, module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
) -> nn.Module:
    """Replaces `_apply`, which `to` and `half` call. It allows casts, and moves from other devices."""
    outcome = functools.cache(lambda device, dtype: function(torch.empty(0, device=device, dtype=dtype)))
    casts, in_place, others = [], [], []
    keeps_a_format = False
    for table, name, tensor in _tensors_in(module, recurse):
        target = outcome(tensor.device, tensor.dtype)
        if target.device != tensor.device and tensor.device in attachment.devices:
            raise RuntimeError(
                f"An offloaded model cannot be moved, here from {tensor.device} to {target.device}. "
                "Call torchferry.restore(model) first."
            )
        reformats = _changes_memory_format(function, tensor)
        if reformats and (isinstance(tensor, OffloadedWeight) or id(tensor) in attachment.with_parts):
            reformats, keeps_a_format = False, True
        if (target.device, target.dtype) == (tensor.device, tensor.dtype) and not reformats:
            continue
        if id(tensor) in attachment.with_parts:
            raise RuntimeError(
                f"A {type(tensor).__name__} in an offloaded model cannot be cast. Call torchferry.restore(model) first."
            )
        if isinstance(tensor, OffloadedWeight):
            casts.append((tensor, target.dtype))
        elif id(tensor) in attachment.placed and not isinstance(tensor, nn.Parameter):
            in_place.append(tensor)  # the attachment would keep a replaced buffer on the device
        else:
            others.append((table, name))
    if keeps_a_format:
        warnings.warn(
            "Streamed weights keep their memory format. Change it before you offload the model.", stacklevel=3
        )
    for placeholder, dtype in casts:
        placeholder.cast_in_place(dtype)
    for buffer in in_place:
        buffer.data = function(buffer)
    if others:
        parts.convert_in_tables(others, function)
    return module


def copy_submodule(attachment: Attachment, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Serves as a submodule's `__deepcopy__`. The copy is an ordinary module on the device."""
    result = memo[id(module)] = object.__new__(type(module))
    vars(result).update(copy.deepcopy(attachment.own_attributes(module), memo))
    return result


def _is_on_disk(tensor: torch.Tensor) -> bool:
    weight = tensor._ferry_source.weight if isinstance(tensor, OffloadedWeight) else None
    return isinstance(weight, StreamedWeight) and weight.streamer.home_of(weight.index) == _C.Home.DISK


def save_real_weights(
    attachment: Attachment, module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    """Replaces `_save_to_state_dict`, so that the module's own code and the user's hooks see real weights."""

    def on_host(tensor: Any) -> Any:
        if keep_vars or not (id(tensor) in attachment.streamed or isinstance(tensor, OffloadedWeight)):
            return tensor
        if attachment.exceeds_host_memory and _is_on_disk(tensor):
            return tensor  # PEFT asks for the whole state dict to pick an adapter from it
        return real_form(tensor, lambda part: part._ferry_source.select(part._ferry_source.weight.share()), CPU)

    twin = object.__new__(type(module))
    vars(twin).update(attachment.own_attributes(module))
    for name in private.TABLES:
        vars(twin)[name] = {key: on_host(tensor) for key, tensor in vars(twin)[name].items()}
    getattr(twin, private.SAVE_TO_STATE_DICT)(destination, prefix, keep_vars)


def check_load(
    attachment: Attachment, module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Stops `load_state_dict` before it has changed anything, if it could not change everything."""
    changed = set()
    for name, tensor in module.state_dict(keep_vars=True).items():
        if (values := state.get(prefix + name)) is None or id(tensor) not in attachment.placed:
            continue
        if metadata.get("assign_to_params_buffers"):
            raise RuntimeError(
                f"{name!r} is offloaded, and cannot load with assign=True. Call torchferry.restore(model) first."
            )
        if _is_on_disk(tensor) and not torch.equal(tensor.on_host(), values.to(CPU, tensor.dtype)):
            changed.add(tensor._ferry_source.weight.index)
    attachment.streamer.require_room(sorted(changed))


def _whereabouts(weight: StreamedWeight | WeightCopy | None) -> str:
    if isinstance(weight, StreamedWeight):
        home = weight.streamer.home_of(weight.index)
        return {_C.Home.PINNED: "pinned", _C.Home.DISK: "on disk"}.get(home, "in pageable memory")
    return "in pageable memory" if weight is not None and weight.device == CPU else "resident"


def describe(attachment: Attachment, module: nn.Module) -> str:
    """Replaces `extra_repr`, so that printing the model says where its weights are."""
    sizes = Counter({"resident": 0, "pinned": 0, "on disk": 0})
    seen: set[object] = set()
    for *_, tensor in _tensors_in(module):
        for part in (tensor, *(parts.inner_tensors(tensor) if id(tensor) in attachment.with_parts else ())):
            weight = part._ferry_source.weight if isinstance(part, OffloadedWeight) else None
            if not parts.is_wrapper(part) and (key := weight or id(part)) not in seen:
                seen.add(key)
                sizes[_whereabouts(weight)] += part.numel() * part.element_size()
    summary = ", ".join(f"{size / (1 << 20):,.2f} MiB {where}" for where, size in sizes.items())
    devices = " and ".join(sorted(map(str, attachment.devices)))
    return "\n".join(filter(None, [type(module).extra_repr(module), f"offloaded to {devices}: {summary}"]))
