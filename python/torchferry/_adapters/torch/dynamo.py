"""What code needs while torch.compile traces it."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchferry._adapters.torch import TORCH

TORCH.require("running between compiled frames")

F = TypeVar("F", bound=Callable[..., Any])

_FRAMES: Any = torch._C._dynamo.eval_frame
set_frame_compiler: Callable[[Any], Any] = _FRAMES.set_eval_frame
"""Sets the callback that compiles this thread's new frames, which may be None, and returns the earlier one."""

COMPILED_CALL = "_compiled_call_impl"  # where `Module.compile` puts the function that a call of the module goes to


def _traced_container_has_attributes() -> bool:
    """Runs while dynamo traces `has_attributes`, and guards the compiled code on the answer."""
    TORCH.require("tracing `to`")
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    variable = output.current_tx.symbolic_locals["container"].realize()
    if variable in output.side_effects.store_attr_mutations or getattr(variable, "dynamic_attributes", None):
        return True  # the traced code has set one
    if variable.source is None:
        return False  # the traced code has made the container
    guard = AttrSource(variable.source, "__dict__").make_guard(GuardBuilder.SEQUENCE_LENGTH)
    install_guard(guard)
    return bool(eval(guard.name, {"G": output.global_scope, "L": output.local_scope}, _get_closure_vars()))


# As torch.compiler.assume_constant_result, which would import dynamo.
_traced_container_has_attributes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_attributes(container: object) -> bool:
    """`bool(vars(container))`, which dynamo cannot trace for an OrderedDict and does not guard for a named tuple."""
    return _traced_container_has_attributes() if torch.compiler.is_dynamo_compiling() else bool(vars(container))


def graph_break() -> None:
    torch._dynamo.graph_break()


def never_compiled(reason: str) -> Callable[[F], F]:
    """A call of the function breaks the graph, and its own frame runs as it is. Unlike `torch.compiler.disable`, this
    does not import dynamo, and leaves it to the function whether the frames below it are compiled."""

    def mark(function: F) -> F:
        vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
        strategy = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT)
        _FRAMES.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def hidden_from_compiler(function: F) -> F:
    """For a function that torch itself calls: neither its frame nor any below it is compiled."""
    skip = _FRAMES._FrameAction.SKIP
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))
    return function


def is_allowed_in_graph(cls: type) -> bool:
    """Whether `allow_in_graph` has marked the class, as diffusers does. Dynamo then cannot look up its methods."""
    if (rules := sys.modules.get("torch._dynamo.trace_rules")) is None:
        return False
    TORCH.require("compiling a marked class")
    return bool(rules.is_callable_allowed(cls))
