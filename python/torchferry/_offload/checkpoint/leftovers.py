"""Judges what only one of a model and its checkpoint has: an error if the outputs would be wrong, else a warning."""

import re
from collections.abc import Collection, Iterable
from itertools import product
from typing import Any

import torch

from torchferry._adapters import transformers
from torchferry._adapters.cpython import warn_caller
from torchferry._adapters.torch.modules import parameter_table
from torchferry._adapters.torch.state_dicts import is_running_statistic
from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.recipe import Recipe
from torchferry._offload.checkpoint.stored import Stored
from torchferry._offload.checkpoint.trial import Target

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


def refuse_dropped_biases(filled: list[Target], contents: Contents, unused: Collection[str]) -> None:
    """Refuses a tensor for a parameter that the module has turned off."""
    for target in filled if unused else ():
        turned_off = [name for name, parameter in parameter_table(target.module).items() if parameter is None]
        for (key, _), attribute in product(target.recipe.memory.keys if target.recipe else (), turned_off):
            extra = key[: key.rfind(".") + 1] + attribute
            if (
                extra in unused
                and extra in contents.makers
                and Stored(extra, contents.recipe(extra), torch.float32).read().any()
            ):
                raise ValueError(
                    f"The checkpoint has {extra!r}, but that {type(target.module).__name__} was built without a "
                    f"{attribute}. Build the model as it was saved, or pass a mapping that leaves this tensor out."
                )


def warn_of_unused(model: Any, unused: Iterable[str]) -> None:
    expected = transformers.patterns_of_unused_keys(model)
    if keys := [key for key in unused if not any(re.search(pattern, key) for pattern in expected)]:
        _warn(f"The model has no place for these tensors of the checkpoint, and runs without them: {_listed(keys)}.")


def judge_missing_buffers(model: Any, missing: list[Target], buffers: list[list[Target]]) -> None:
    """A checkpoint may be older than a mask or a table that the model computes. It cannot lack a running statistic,
    nor a buffer that it has for another module of the same class."""
    expected = transformers.patterns_of_missing_keys(model)
    missing = [one for one in missing if not any(re.search(pattern, one.name) for pattern in expected)]
    saved = {
        (type(one.module), one.attribute) for names in buffers for one in names if one.recipe and one.recipe.memory.keys
    }
    for one in missing:
        if is_running_statistic(one.module, one.attribute) or (type(one.module), one.attribute) in saved:
            raise ValueError(
                f"The checkpoint has no tensor {one.name!r}, so that buffer would keep its initial values. Add it to "
                "the checkpoint, or, if those values are right, register it with persistent=False."
            )
    if missing:
        _warn(f"The checkpoint lacks these buffers, which keep their values: {_listed([one.name for one in missing])}.")


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES_IN_WARNING} more" if len(names) > _MOST_NAMES_IN_WARNING else ""
    return ", ".join(map(repr, names[:_MOST_NAMES_IN_WARNING])) + rest


def _warn(message: str) -> None:
    warn_caller(message)
