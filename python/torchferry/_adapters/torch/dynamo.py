"""What code needs while torch.compile traces it."""

import torch

from torchferry._adapters.torch import TORCH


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
