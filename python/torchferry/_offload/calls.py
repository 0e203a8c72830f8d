"""What happens around the forward of each module of an offloaded model."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchferry import _C
from torchferry import _private_torch as private
from torchferry._offload.arriving import send_back
from torchferry._offload.gradients import saving_nothing
from torchferry._offload.placeholder import OffloadedWeight
from torchferry._offload.streamer import Running, Streamer


@dataclass
class ModelState:
    """What all calls of one model have in common."""

    running: Running
    streamer: Streamer | None
    skip_keys: tuple[Hashable, ...]
    spans_devices: bool  # if so, every call moves its inputs, and not only the outermost
    allows_backward: bool
    attached: bool = True


@dataclass
class CallPlan:
    """What the call of one module needs."""

    device: torch.device | None  # where its inputs go; None leaves that to the module's children
    units: list[int]
    is_whole_forward: bool  # the module holds several blocks, so its call shows the scheduler their order
    returns_outputs: bool  # to the device of the first input


def _first_device(inputs: Any, skip_keys: tuple[Hashable, ...]) -> torch.device | None:
    leaves: list[Any] = []
    _C.map_leaves(inputs, leaves.append, skip_keys)
    return next((leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)), None)


def _fetch_if_offloaded(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, OffloadedWeight) else leaf


def _clone_views(output: Any, loan: _C.WeightLoan) -> Any:
    """Clones outputs that view a lent weight. Otherwise the loan copies that whole weight: Note [Escaped weights]."""
    if type(output) is tuple:
        return tuple([_clone_views(item, loan) for item in output])
    return output.clone() if loan.holds(output) else output


class Forward:
    """Stands in for a module's `forward`. Unlike hooks, it sees direct calls too, and cleans up after Ctrl-C."""

    def __init__(self, module: nn.Module, state: ModelState, call_plan: CallPlan) -> None:
        forward: Callable[..., Any] = module.forward
        functools.update_wrapper(self, forward, updated=())
        self._forward = _with_flat_weights(module, forward) if isinstance(module, nn.RNNBase) else forward
        self._state = state
        self._call_plan = call_plan

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._state.attached:
            return self.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
        if self._state.running.active:
            return self._run(args, kwargs, place=self._state.spans_devices)
        return self._run_outermost(args, kwargs)

    def _run_outermost(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, streamer = self._state, self._state.streamer
        origin = _first_device((args, kwargs), state.skip_keys) if self._call_plan.returns_outputs else None
        whole = False
        try:
            state.running.active = True
            if streamer is not None:
                streamer.collect_writes()
            with saving_nothing(unless=state.allows_backward):
                output = self._run(args, kwargs, place=True)
                if streamer is not None:
                    output = _C.map_leaves(output, _fetch_if_offloaded, ())
            whole = self._call_plan.is_whole_forward
        finally:
            state.running.active = False
            if streamer is not None:
                streamer.scheduler.end_forward(whole)
        return output if origin is None else send_back(output, origin, state.skip_keys)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], place: bool) -> Any:
        call_plan, streamer = self._call_plan, self._state.streamer
        if place and call_plan.device is not None:
            args, kwargs = _C.overlapped_to((args, kwargs), call_plan.device, self._state.skip_keys)
        if not call_plan.units or streamer is None:
            return self._forward(*args, **kwargs)
        with streamer.lend(call_plan.units) as loan:
            return _clone_views(self._forward(*args, **kwargs), loan)


def _with_flat_weights(module: nn.RNNBase, forward: Callable[..., Any]) -> Callable[..., Any]:
    """A recurrent layer caches a list of its weights. That list must hold the lent ones, and only during the call."""
    lock = threading.RLock()

    def run(*args: Any, **kwargs: Any) -> Any:
        with lock:
            cache = private.rnn_weight_cache(module)
            kept = {name: vars(module)[name] for name in cache}
            vars(module).update(cache)
            try:
                return forward(*args, **kwargs)
            finally:
                vars(module).update(kept)

    return run
