"""bitsandbytes: its 8-bit layer, whose first call moves the weight into a `state` that outlasts the call."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry._adapters.torch.modules import parameter_table
from torchferry._adapters.torch.tensors import plain
from torchferry._support.library import Library, derives_from

_EIGHT_BITS = "offloading 8-bit layers"
BITSANDBYTES = Library("bitsandbytes", {_EIGHT_BITS: ["bitsandbytes.nn.modules:Linear8bitLt.init_8bit_state"]})


def is_8bit(module: Any) -> bool:
    if not derives_from(type(module), BITSANDBYTES.package, "Linear8bitLt"):
        return False
    BITSANDBYTES.require(_EIGHT_BITS)
    return not module.state.has_fp16_weights


def rewind(model: nn.Module, is_offloaded: bool) -> None:
    """Puts each 8-bit layer's scales back on its weight. An offloaded weight gets no second name, `CB`."""
    for module in filter(is_8bit, model.modules()):
        weight, state = parameter_table(module)["weight"], vars(module)["state"]
        if weight.dtype == torch.int8:
            weight.SCB = state.SCB if weight.SCB is None else weight.SCB
            weight.CB = None if is_offloaded else plain(weight)
            state.CB = state.SCB = None


def run_8bit(module: Any, patched_forward: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the layer with a state for this call alone, which a backward keeps as long as it needs it."""
    weight, own_state = module.weight, module.state
    state = own_state
    if weight.dtype == torch.int8 and weight.SCB is not None:
        state = copy.copy(own_state)
        weight.CB, state.CB, state.SCB = None, plain(weight), weight.SCB
    if patched_forward is None:  # a twin, so that threads share no state
        twin = object.__new__(type(module))
        vars(twin).update(vars(module), state=state)
        return type(module).forward(twin, *args, **kwargs)
    try:
        module.state = state
        return patched_forward(*args, **kwargs)
    finally:
        module.state = own_state
