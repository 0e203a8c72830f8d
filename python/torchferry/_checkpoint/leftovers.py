"""Judges what only one of a model and its checkpoint has: an error if the outputs would be wrong, else a warning."""

import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from torchferry import _private_torch as private
from torchferry._checkpoint.contents import Contents
from torchferry._checkpoint.recipe import Recipe
from torchferry._checkpoint.stored import Stored

_SCALE = re.compile(r"[._](scale|zero_point|absmax|quant_|qweight|qzeros|SCB)")
_MOST_NAMES_IN_WARNING = 5


def looks_quantized(key: str) -> bool:
    return _SCALE.search(key) is not None


def refuse_dropped_scales(recipes: Iterable[Recipe], unused: Collection[str], remedy: str) -> None:
    """A quantized weight means nothing without the tensors that are saved beside it."""
    dtypes = dict(source for recipe in recipes for source in recipe.memory.sources)
    narrow = {
        key.rpartition(".")[0]: key for key, dtype in dtypes.items() if dtype.itemsize == 1 and dtype != torch.bool
    }
    float8 = next((key for key, dtype in dtypes.items() if dtype.itemsize == 1 and dtype.is_floating_point), None)
    for key in unused:
        owners = [key[: match.start()] for match in _SCALE.finditer(key) if key[: match.start()] in dtypes]
        owner = owners[0] if owners else narrow.get(key.rpartition(".")[0]) if "." in key else None
        if owner or (float8 and "scale" in key.lower()):
            raise ValueError(
                f"The checkpoint is quantized, and the model is not: it has no place for {key!r}, without which "
                f"{owner or float8!r} is wrong. {remedy}"
            )


def refuse_dropped_biases(
    model: nn.Module, recipes: dict[str, Recipe], contents: Contents, unused: Collection[str]
) -> None:
    """Refuses a tensor for a parameter that the module has turned off. `recipes` is by the model's names."""
    for name, key in ((name, key) for name, recipe in recipes.items() for key, _ in recipe.memory.sources):
        module = model.get_submodule(name.rpartition(".")[0])
        for attribute, parameter in private.parameter_table(module).items():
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
    expected = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    if keys := [key for key in unused if not any(re.search(pattern, key) for pattern in expected)]:
        _warn(f"The model has no place for these tensors of the checkpoint, and runs without them: {_listed(keys)}.")


def judge_missing_buffers(model: Any, buffers: dict[str, torch.Tensor]) -> None:
    """`buffers` are saved by `state_dict`, but are not in the checkpoint."""
    expected = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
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
    if buffer.is_meta or buffer.layout != torch.strided or buffer.is_complex():
        return False
    values = buffer.detach().cpu().flatten().double()
    distinct, steps = values.unique(), values.diff()
    is_table = len(values) >= 8 and bool((steps > 0).all() or (steps < 0).all())
    return len(distinct) > 1 and (buffer.dtype == torch.int64 or (len(distinct) == 2 and 0 in distinct) or is_table)


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES_IN_WARNING} more" if len(names) > _MOST_NAMES_IN_WARNING else ""
    return ", ".join(map(repr, names[:_MOST_NAMES_IN_WARNING])) + rest


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
