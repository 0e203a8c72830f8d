"""Judges what only one of a model and its checkpoint has: an error if the outputs would be wrong, else a warning."""

import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from torchferry._adapters import transformers
from torchferry._adapters.torch.modules import parameter_table
from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.recipe import Recipe
from torchferry._offload.checkpoint.stored import Stored

# How scales are named: after their weight, in the module of a weight of 8 bits, and anywhere in a float8 checkpoint.
_SCALE_SUFFIX = re.compile(r"[._](scale|zero_point|absmax|quant_)[^.]*$")
_SCALE_BESIDE = re.compile(r"scale|zero|SCB")
_SCALE_ELSEWHERE = re.compile(r"scales|scale_(inv|weight)|weight_scale|scaled_fp8")
_MOST_NAMES_IN_WARNING = 5


def looks_quantized(key: str) -> bool:
    return re.search(r"weight[._](scale|absmax|quant_)|\.(qweight|weight_packed|SCB)$", key) is not None


def refuse_dropped_scales(recipes: Iterable[Recipe], unused: Collection[str], remedy: str) -> None:
    """A quantized weight means nothing without the tensors that are saved with it."""
    dtypes = dict(source for recipe in recipes for source in recipe.memory.keys)
    narrow = {_module_of(key): key for key, dtype in dtypes.items() if dtype.itemsize == 1 and dtype != torch.bool}
    float8 = {module: key for module, key in narrow.items() if dtypes[key].is_floating_point}

    def weight_of(key: str) -> str | None:
        module = _module_of(key)
        if (suffix := _SCALE_SUFFIX.search(key)) and key[: suffix.start()] in dtypes:
            return key[: suffix.start()]
        if module in narrow and (_SCALE_BESIDE.search(key.removeprefix(module)) or (module and module in float8)):
            return narrow[module]
        return next(iter(float8.values()), None) if _SCALE_ELSEWHERE.search(key) else None

    for key in unused:
        if weight := weight_of(key):
            raise ValueError(
                f"The checkpoint is quantized, and the model is not: it has no place for {key!r}, without which "
                f"{weight!r} is wrong. {remedy}"
            )


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def refuse_dropped_biases(
    model: nn.Module, recipes: dict[str, Recipe], contents: Contents, unused: Collection[str]
) -> None:
    """Refuses a tensor for a parameter that the module has turned off. `recipes` is by the model's names."""
    for name, key in ((name, key) for name, recipe in recipes.items() for key, _ in recipe.memory.keys):
        module = model.get_submodule(_module_of(name))
        for attribute, parameter in parameter_table(module).items():
            extra = key[: key.rfind(".") + 1] + attribute
            if (
                parameter is None
                and extra in unused
                and Stored(extra, contents.recipe(extra), torch.float32).read().any()
            ):
                raise ValueError(
                    f"The checkpoint has {extra!r}, but that {type(module).__name__} was built without a {attribute}. "
                    "Build the model as it was saved, or pass a mapping that leaves this tensor out."
                )


def warn_of_unused(model: Any, unused: Iterable[str]) -> None:
    expected = transformers.patterns_of_unused_keys(model)
    if keys := [key for key in unused if not any(re.search(pattern, key) for pattern in expected)]:
        _warn(f"The model has no place for these tensors of the checkpoint, and runs without them: {_listed(keys)}.")


def judge_missing_buffers(model: Any, buffers: dict[str, torch.Tensor]) -> None:
    """`buffers` are saved by `state_dict`, but are not in the checkpoint."""
    expected = transformers.patterns_of_missing_keys(model)
    names = [name for name in buffers if not any(re.search(pattern, name) for pattern in expected)]
    for name in names:
        if not name.endswith("num_batches_tracked") and not _is_constant(buffers[name]):
            raise ValueError(
                f"The checkpoint has no tensor {name!r}, so that buffer would keep its initial values. Add it to the "
                "checkpoint, or, if those values are right, register it with persistent=False."
            )
    if names:
        _warn(f"The checkpoint lacks these buffers, which keep their values: {_listed(names)}.")


def _is_constant(buffer: torch.Tensor) -> bool:
    """Whether the buffer looks computed and not learned: a mask, indices, or a table such as rotary frequencies."""
    if buffer.numel() == 0:
        return True
    if buffer.layout != torch.strided or buffer.is_complex():
        return False
    values = buffer.detach().cpu().flatten().double()
    distinct, steps = values.unique(), values.diff()
    is_table = len(values) >= 8 and bool((steps > 0).all() or (steps < 0).all())
    return len(distinct) > 1 and (buffer.dtype == torch.int64 or (len(distinct) == 2 and 0 in distinct) or is_table)


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES_IN_WARNING} more" if len(names) > _MOST_NAMES_IN_WARNING else ""
    return ", ".join(map(repr, names[:_MOST_NAMES_IN_WARNING])) + rest


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=7)
