"""What happens around the forward of each module of an offloaded model."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchferry import _C
from torchferry._adapters.torch.modules import rnn_weight_cache
from torchferry._offload.weights.placeholder import OffloadedWeight
from torchferry._transfer.to import to


@dataclass
class ModelState:
    """What all calls of one model have in common."""

    streamer: _C.WeightStreamer
    skip_keys: tuple[Hashable, ...]
    spans_devices: bool  # if so, every call moves its inputs, and not only the outermost
    train: bool
    attached: bool = True


@dataclass
class CallPlan:
    """What the call of one module needs."""

    device: torch.device | None  # where its inputs go; None leaves that to the module's children
    units: list[int]
    is_whole_forward: bool  # the module holds several blocks, so its call shows the scheduler their order
    returns_outputs: bool  # to the device of the first input


def _first_device(inputs: Any, skip_keys: tuple[Hashable, ...]) -> torch.device | None:
    return next((leaf.device for leaf in _C.leaves(inputs, skip_keys)), None)


def _fetch_if_offloaded(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, OffloadedWeight) else leaf


def _clone_views(output: Any, streamer: _C.WeightStreamer) -> Any:
    """Clones outputs that view a lent weight. Otherwise the loan copies that whole weight: Note [Escaped weights]."""
    if type(output) is tuple:
        return tuple([_clone_views(item, streamer) for item in output])
    return output.clone() if isinstance(output, torch.Tensor) and streamer.is_view(output) else output


def wrap_forward(module: nn.Module, state: ModelState, call_plan: CallPlan) -> MethodType:
    """Returns the method that stands in for the module's `forward`. Unlike hooks, it sees direct calls too."""
    call = _Forward(module, state, call_plan).call

    @functools.wraps(type(module).forward, updated=())
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(call) if is_dynamo_compiling() else call)(self, args, kwargs)

    return MethodType(forward, module)


class _Forward:
    def __init__(self, module: nn.Module, state: ModelState, call_plan: CallPlan) -> None:
        self._instance_forward = vars(module).get("forward")
        self._rnn_lock = threading.RLock() if isinstance(module, nn.RNNBase) else None
        self._state = state
        self._call_plan = call_plan

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, call_plan = self._state, self._call_plan
        if not state.attached:
            return self._forward(module, args, kwargs)
        if state.streamer.is_running():
            return self._run(module, args, kwargs, place=state.spans_devices)

        def run_outermost() -> Any:
            return _C.map(self._run(module, args, kwargs, place=True), _fetch_if_offloaded)

        origin = _first_device((args, kwargs), state.skip_keys) if call_plan.returns_outputs else None
        output = state.streamer.run_forward(call_plan.is_whole_forward, run_outermost)
        return output if origin is None else to(output, origin, skip_keys=state.skip_keys)

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], place: bool) -> Any:
        call_plan, streamer = self._call_plan, self._state.streamer
        if place and call_plan.device is not None:
            args, kwargs = _C.overlapped_to((args, kwargs), call_plan.device, self._state.skip_keys)
        if not call_plan.units:
            return self._forward(module, args, kwargs)
        exposed = not self._may_need_backward(module, (args, kwargs))  # Note [Training]
        return streamer.with_weights(
            call_plan.units, exposed, lambda: _clone_views(self._forward(module, args, kwargs), streamer)
        )

    def _may_need_backward(self, module: nn.Module, inputs: Any) -> bool:
        """A wrong "no" costs memory and nothing else: the weights that autograd saves are then escaped weights."""
        return torch.is_grad_enabled() and (
            self._state.train
            or any(leaf.requires_grad for leaf in _C.leaves(inputs, self._state.skip_keys))
            or any(parameter.requires_grad for parameter in module.parameters())
        )

    def _forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The class's `forward` is looked up now, since it may have been patched.
        forward: Callable[..., Any] = self._instance_forward or partial(type(module).forward, module)
        if self._rnn_lock is None or not self._state.attached:
            return forward(*args, **kwargs)
        # A recurrent layer caches a list of its weights, whose addresses cuDNN reads. So during the call, and only
        # then, that list holds real tensors.
        with self._rnn_lock:
            cache = rnn_weight_cache(module, _fetch_if_offloaded)
            kept = {name: vars(module)[name] for name in cache}
            try:
                vars(module).update(cache)
                return forward(*args, **kwargs)
            finally:
                vars(module).update(kept)
