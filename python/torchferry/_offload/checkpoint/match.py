"""Matches a model to a checkpoint, and checks everything that can be checked without reading the weights."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.modules import buffer_table, is_persistent, parameter_table
from torchferry._offload.checkpoint import leftovers
from torchferry._offload.checkpoint.contents import Contents, contents_of_mapping
from torchferry._offload.checkpoint.folders import contents_of_path
from torchferry._offload.checkpoint.names import Names, named_tensors
from torchferry._offload.checkpoint.recipe import Recipe
from torchferry._offload.checkpoint.stored import Stored

Checkpoint = str | os.PathLike[str] | Mapping[str, torch.Tensor] | None

_IF_QUANTIZED = "Load it with torchferry.from_pretrained, or with its own library, and offload it without a checkpoint."


@dataclass(eq=False)
class _Target:
    """A parameter or a saved buffer, with all its names."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    found: dict[str, Recipe] = field(default_factory=dict)


def match_checkpoint(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Stored]:
    """Returns what the checkpoint holds for each name that takes its values from there. The model is not changed.

    Tied names get the same object.
    """
    if checkpoint is None:
        return {}
    with torch.inference_mode(False), torch.no_grad():
        return _match(model, _open(checkpoint))


def _open(checkpoint: Any) -> Contents:
    if isinstance(checkpoint, str | os.PathLike):
        return contents_of_path(Path(checkpoint).expanduser().absolute())
    if hasattr(checkpoint, "keys") and hasattr(checkpoint, "__getitem__"):
        return contents_of_mapping(checkpoint)
    raise TypeError(f"checkpoint must be a path or a mapping from name to tensor, not a {type(checkpoint).__name__}.")


def _saved_buffers(module: nn.Module) -> dict[str, Any]:
    return {name: one for name, one in buffer_table(module).items() if is_persistent(module, name)}


def _targets(model: nn.Module, table_of: Callable[[nn.Module], dict[str, Any]]) -> list[_Target]:
    targets: dict[int, _Target] = {}
    for name, *_, tensor in named_tensors(model, table_of):
        targets.setdefault(id(tensor), _Target(tensor)).names.append(name)
    return list(targets.values())


def _match(model: nn.Module, contents: Contents) -> dict[str, Stored]:
    parameters, buffers = _targets(model, parameter_table), _targets(model, _saved_buffers)
    needed = [one for one in parameters if one.tensor.is_meta] or parameters
    all_names = [name for target in parameters + buffers for name in target.names]
    names = Names(model, all_names, [target.names for target in needed], contents)
    for target in needed + buffers:
        target.found = _find(names, target.names) or _find(names, names.with_declared_ties(target.names))

    recipes = [recipe for target in needed + buffers for recipe in target.found.values()]
    unused = names.unused_keys()
    leftovers.refuse_dropped_scales(recipes, unused, _IF_QUANTIZED)
    for target in needed + buffers:
        _require_converted(target, names, unused)
        for name, recipe in target.found.items():
            _require_fit(name, recipe, target.tensor)
    for target in needed:
        _require_parameter(target, unused)
    found = {name: recipe for target in needed for name, recipe in target.found.items()}
    leftovers.refuse_dropped_biases(model, found, contents, set(unused))

    matched = _share_ties(needed, names) | _share_ties(buffers, names)
    missing = [
        one
        for one in buffers
        if not one.found and not one.tensor.is_meta and _is_beside_loaded(one.names[0], parameters)
    ]
    leftovers.judge_missing_buffers(model, {target.names[0]: target.tensor for target in missing})
    leftovers.warn_of_unused(model, unused)
    return matched


def _find(names: Names, candidates: list[str]) -> dict[str, Recipe]:
    return {name: recipe for name in candidates if (recipe := names.recipe(name)) is not None}


def _require_converted(target: _Target, names: Names, unused: list[str]) -> None:
    for name in (name for name in target.names if name in names.failures):
        raise ValueError(f"Cannot read {name!r} from the checkpoint: {names.failures[name]}{_if_quantized(unused)}")


def _if_quantized(unused: list[str]) -> str:
    key = next(filter(leftovers.looks_quantized, unused), None)
    return f" To judge by {key!r}, it is quantized. {_IF_QUANTIZED}" if key else ""


def _require_parameter(target: _Target, unused: list[str]) -> None:
    name, tensor = target.names[0], target.tensor
    if not target.found:
        hint = f" It has {min(unused)!r}, which the model has not." if unused else ""
        raise ValueError(f"The checkpoint has no tensor {name!r}.{_if_quantized(unused) or hint}")
    if type(tensor) not in (nn.Parameter, torch.Tensor) or not _C.is_plain_data(tensor):
        raise TypeError(f"{name!r} is no plain dense parameter, and cannot be read from a checkpoint.")


def _require_fit(name: str, recipe: Recipe, tensor: torch.Tensor) -> None:
    if (shape := tuple(recipe.like.shape)) != tensor.shape:
        raise ValueError(f"The checkpoint's {name!r} has shape {shape}, but the model needs {tuple(tensor.shape)}.")
    dtypes = [dtype for _, dtype in recipe.memory.keys]  # as saved, since the library's loader casts anything
    if dtypes and not any(
        one == tensor.dtype or (one.is_floating_point and tensor.is_floating_point()) for one in dtypes
    ):
        raise ValueError(f"The checkpoint's {name!r} is {dtypes[0]}, but the model needs {tensor.dtype}.")


def _share_ties(targets: list[_Target], names: Names) -> dict[str, Stored]:
    """Tied targets get one object, as do the names of one target. Two keys that only share their bytes are no tie:
    that is how a layer is duplicated in a state dict."""
    shared: dict[tuple[str, Recipe, torch.dtype], Stored] = {}
    matched: dict[str, Stored] = {}
    for target in (target for target in targets if target.found):
        (name, recipe), *others = target.found.items()
        dtype = target.tensor.dtype
        stored = shared.setdefault((names.tie_of(name), recipe, dtype), Stored(name, recipe, dtype))
        for other_name, other in others:
            if other is not recipe and not _have_equal_bytes(stored, Stored(other_name, other, dtype)):
                raise ValueError(
                    f"The model ties {other_name!r} to {name!r}, but the checkpoint has different values for them. "
                    "Build it without that tie, as with tie_word_embeddings=False, or use torchferry.from_pretrained."
                )
        matched |= dict.fromkeys(target.names, stored)
    return matched


def _have_equal_bytes(one: Stored, other: Stored) -> bool:
    return torch.equal(one.read().view(-1).view(torch.uint8), other.read().view(-1).view(torch.uint8))


def _is_beside_loaded(buffer: str, parameters: list[_Target]) -> bool:
    """Whether the nearest parameters come from the checkpoint. If they keep their values, so may the buffer."""
    prefix = buffer
    while prefix:
        prefix = prefix.rpartition(".")[0]
        start = f"{prefix}." if prefix else ""
        if near := [one for one in parameters if any(name.startswith(start) for name in one.names)]:
            return any(one.found for one in near)
    return True
