"""What happens around the forward of each module of an offloaded model."""

import threading
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters import bitsandbytes
from torchferry._adapters.torch.dynamo import COMPILED_CALL, never_compiled, set_frame_compiler
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.experts import route_for
from torchferry._offload.attach.forward import Function, fetch_if_offloaded, make_forward, own_forward_of, run_recurrent
from torchferry._offload.attach.summary import explain_out_of_memory
from torchferry._offload.plan.calls import CallPlan
from torchferry._offload.weights.placeholder import leave_values_to_views, set_placeholder_dtype
from torchferry._offload.weights.unit import Scope, open_scopes
from torchferry._transfer.to import to

_BLOCK_BY_BLOCK = (
    "An offloaded model is compiled block by block, since each block's weights are lent around its call. The code "
    "between the blocks may run uncompiled. To compile only the blocks, call each one's compile method."
)
_MEMBERS_OF_ANY_MODULE = tuple(vars(nn.Module()))


@dataclass
class ModelState:
    """What all calls of one model have in common."""

    attachment: Attachment
    skip_keys: tuple[Hashable, ...]
    running: Scope = field(default_factory=Scope)  # an outermost call
    placed: dict[torch.device, Scope] = field(default_factory=dict)  # a call of a module that is all on that device
    has_warned: bool = False

    def note_replaced(self, weight: int, dtype: torch.dtype) -> None:
        leave_values_to_views(self.attachment.weights[weight])
        set_placeholder_dtype(self.attachment.weights[weight], dtype)


class Call:
    """One module's forward runs inside some scopes. Its callers have opened them, or else `enter` does."""

    def __init__(self, module: nn.Module, state: ModelState, plan: CallPlan) -> None:
        self.own_forward = own_forward_of(module)
        self._module = module
        self._state = state
        self._plan = plan
        self._units = [state.attachment.units[number] for number in plan.units]
        self._inputs_placed = state.running
        if plan.device is not None:
            self._inputs_placed = state.placed.setdefault(plan.device, Scope()) if plan.is_on_one_device else Scope()
        self.scopes: Sequence[Scope] = (self._inputs_placed, *(unit.scope for unit in self._units))
        inner = module.modules() if self._units else ()
        self._attributes = [vars(one) for one in inner]
        self._route = route_for(plan.experts, state.attachment, plan.units) if plan.experts else None

    def attach(self) -> None:
        module, attachment = self._module, self._state.attachment
        attachment.on_undo(partial(setattr, self, "scopes", ()))  # the user may have kept the forward
        if isinstance(module, nn.RNNBase) and self._units:
            self.own_forward = partial(run_recurrent, module, self.own_forward, threading.RLock())
            attachment.patches.set(module, "flatten_parameters", lambda: None)  # it would move them into one buffer
        if bitsandbytes.is_8bit(module):
            self.own_forward = partial(bitsandbytes.run_8bit, module, self.own_forward)
        attachment.patches.set(module, "forward", MethodType(make_forward(self, type(module)), module))
        attachment.patches.set(module, "compile", self._compile)
        self._wrap_compiled_call()

    def _compile(self, *args: Any, **kwargs: Any) -> None:
        type(self._module).compile(self._module, *args, **kwargs)
        self._wrap_compiled_call()

    def _wrap_compiled_call(self) -> None:
        """The scopes open outside the compiled function, which then needs no graph break."""
        if (compiled := vars(self._module).get(COMPILED_CALL)) is not None:
            self._state.attachment.patches.set(self._module, COMPILED_CALL, partial(self._enter_compiled, compiled))

    @never_compiled(_BLOCK_BY_BLOCK)
    def _enter_compiled(self, compiled: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Routing would break the graph, so a compiled block gets all its experts if the slots hold them."""
        experts = self._plan.inner_experts
        if experts and self.scopes and self._state.attachment.streamer.rows_per_piece(experts) is None:
            return self._with_experts.enter(compiled, *args, **kwargs)
        return self.enter(compiled, *args, **kwargs)

    @cached_property
    def _with_experts(self) -> "Call":
        units = sorted({*self._plan.units, *self._plan.inner_experts})
        return Call(self._module, self._state, replace(self._plan, units=units))

    @never_compiled(_BLOCK_BY_BLOCK)
    def enter(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        compiler = set_frame_compiler(None)
        try:
            state = self._state
            if compiler and self._units and not state.has_warned:
                state.has_warned = True
                warnings.warn(_BLOCK_BY_BLOCK, stacklevel=2)
            if compiler is not None:
                run = partial(_with_compiler, compiler, run)
            if not self.scopes:
                return run(*args, **kwargs)
            if state.running.tensors is not None:
                return self._place_and_borrow(run, args, kwargs)
            origin = _first_device((args, kwargs), state.skip_keys) if self._plan.returns_outputs else None
            outermost = partial(_C.closing_scopes, [state.running], partial(self._run_outermost, run, args, kwargs))
            try:
                output = state.attachment.streamer.run_forward(self._plan.is_whole_forward, outermost)
            except torch.OutOfMemoryError as error:
                explain_out_of_memory(state.attachment, error)
                raise
            return output if origin is None else to(output, origin, skip_keys=state.skip_keys)
        finally:
            set_frame_compiler(compiler)

    def _run_outermost(self, run: Function, args: Any, kwargs: Any) -> Any:
        self._state.running.tensors = ()
        return _C.map(self._place_and_borrow(run, args, kwargs), fetch_if_offloaded)

    def _place_and_borrow(self, run: Function, args: Any, kwargs: Any) -> Any:
        state, device = self._state, self._plan.device
        if device is not None and (self._inputs_placed.tensors is None or not self._plan.is_on_one_device):
            args, kwargs = _C.overlapped_to((args, kwargs), device, state.skip_keys)
        closed = [scope for scope in self.scopes if scope.tensors is None]
        inside = partial(_C.closing_scopes, closed, partial(self._run_inside, run, args, kwargs))
        with_weights, plan = state.attachment.streamer.with_weights, self._plan
        if self._route is not None:

            def borrow(rows: list[int] | None) -> Any:
                if rows == []:
                    return _C.closing_scopes(closed, partial(self._run_on_placeholders, run, args, kwargs))
                return with_weights(plan.units, inside, state.note_replaced, rows)

            return self._route(borrow, args, kwargs)
        output = with_weights(plan.units, inside, state.note_replaced, None)
        # The code between the layers may combine their outputs, so it always runs on the model's own device.
        return output if plan.output_device is None else _C.overlapped_to(output, plan.output_device, state.skip_keys)

    def _run_on_placeholders(self, run: Function, args: Any, kwargs: Any) -> Any:
        for unit in self._units:
            if unit.scope.tensors is None:
                unit.scope.tensors = [member.tensor for member in unit.members]
        return self._run_inside(run, args, kwargs)

    def _run_inside(self, run: Function, args: Any, kwargs: Any) -> Any:
        if self._plan.is_on_one_device:
            self._inputs_placed.tensors = ()
        if not (units := [unit for unit in self._units if unit.scope.tensors is None]):
            return run(*args, **kwargs)
        open_scopes(units, self._state.attachment.positions)
        output = run(*args, **kwargs)
        for unit in units:
            _C.keep_attributes(unit.members, unit.scope.tensors, unit.with_parts)
        # Note [Windows]. A view that is not cloned here either takes memory for its whole weight, or is left with none.
        if _C.will_close_windows():
            _C.clone_views_in(self._attributes, _MEMBERS_OF_ANY_MODULE)
        return _C.map(output, _clone_if_temporary)


@never_compiled(_BLOCK_BY_BLOCK)
def _with_compiler(compiler: object, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    set_frame_compiler(compiler)
    try:
        return run(*args, **kwargs)
    finally:
        set_frame_compiler(None)


def _first_device(inputs: Any, skip_keys: tuple[Hashable, ...]) -> torch.device | None:
    return next((leaf.device for leaf in _C.leaves(inputs, skip_keys)), None)


def _clone_if_temporary(leaf: torch.Tensor) -> torch.Tensor:
    return leaf.clone() if _C.is_temporary(leaf) else leaf
