"""The members of nn.Module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry._adapters.torch import TORCH

TORCH.require("changing a module")
TORCH.require_attributes("changing a module", nn.Module(), "_parameters", "_buffers", "_non_persistent_buffers_set")

# Those that offload replaces.
TABLES, APPLY, SAVE_TO_STATE_DICT = ("_parameters", "_buffers"), "_apply", "_save_to_state_dict"


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def copy_to_meta(module: nn.Module) -> Any:
    """A copy of the tree of modules with untied tensors on meta. It shares every other attribute with the original."""

    def on_meta(table: dict[str, Any]) -> dict[str, Any]:
        return {
            name: None if one is None else torch.empty(one.shape, dtype=one.dtype, device="meta")
            for name, one in table.items()
        }

    copy = object.__new__(type(module))
    vars(copy).update({name: one.copy() if type(one) in (list, set) else one for name, one in vars(module).items()})
    parameters = {
        name: one if one is None else nn.Parameter(one, False) for name, one in on_meta(module._parameters).items()
    }
    children = {name: None if child is None else copy_to_meta(child) for name, child in module._modules.items()}
    vars(copy).update(_parameters=parameters, _buffers=on_meta(module._buffers), _modules=children)
    return copy


def rnn_weight_cache(module: Any, fetch: Callable[[Any], Any]) -> dict[str, Any]:
    """The attributes in which a recurrent layer caches its weights, filled with `fetch` of each that it has now."""
    weights = [fetch(getattr(module, name, None)) for name in module._flat_weights_names]
    return {"_flat_weights": weights, "_flat_weight_refs": [None] * len(weights)}


def apply_to_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, with `convert` in place of `Tensor.to`."""
    module._apply(convert)


def loads_by_assigning(metadata: dict[str, Any]) -> bool:
    """Whether a hook of `load_state_dict` that gets this metadata runs under `assign=True`."""
    return bool(metadata.get("assign_to_params_buffers"))
