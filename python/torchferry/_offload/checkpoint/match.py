"""Matches a model to a checkpoint, and checks everything that can be checked without reading the weights."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters import transformers
from torchferry._offload.checkpoint import leftovers
from torchferry._offload.checkpoint.contents import Contents, contents_of_mapping
from torchferry._offload.checkpoint.folders import contents_of_path
from torchferry._offload.checkpoint.readings import Reading, other_readings, with_conversion
from torchferry._offload.checkpoint.recipe import Recipe
from torchferry._offload.checkpoint.stored import Stored
from torchferry._offload.checkpoint.trial import Target, Trial

Checkpoint = str | os.PathLike[str] | Mapping[str, Any] | None

_IF_QUANTIZED = "Load it with torchferry.from_pretrained, or with its own library, and offload it without a checkpoint."


class Match(NamedTuple):
    stored: dict[int, Stored]  # by the id of each tensor that takes its values from the checkpoint
    undo_steps: list[Callable[[], object]]  # for what loading has done to the model besides, such as its extra state


def match_checkpoint(model: nn.Module, checkpoint: Checkpoint) -> Match:
    """The model's tensors are not changed, and after an error nothing is. Tied tensors get the same `Stored`."""
    if checkpoint is None:
        return Match({}, [])
    with torch.inference_mode(False), torch.no_grad():
        attempt = _choose(model, _open(checkpoint))
        try:
            return Match(attempt.judge(), attempt.trial.undo_steps)
        except BaseException:
            attempt.trial.undo()
            raise


def _open(checkpoint: Any) -> Contents:
    if isinstance(checkpoint, str | os.PathLike):
        return contents_of_path(Path(checkpoint).expanduser().absolute())
    if hasattr(checkpoint, "keys") and hasattr(checkpoint, "__getitem__"):
        return contents_of_mapping(checkpoint)
    raise TypeError(f"checkpoint must be a path or a mapping from name to tensor, not a {type(checkpoint).__name__}.")


def _choose(model: nn.Module, contents: Contents) -> "_Attempt":
    """The checkpoint as it is, or else the one other reading that fills the model, or else the closest."""
    closest = _attempt(model, Reading(contents))
    if closest.is_complete:
        return closest
    closest.trial.undo()
    complete: dict[frozenset[Hashable], _Attempt] = {}
    for reading in other_readings(model, contents):
        attempt = _attempt(model, reading)
        attempt.trial.undo()
        if attempt.is_complete:
            complete.setdefault(attempt.values(), attempt)
        closest = min(closest, attempt, key=_Attempt.shortfall)
    if len(complete) > 1:
        choices = ", and ".join(one.reading.label or "at its top" for one in complete.values())
        raise ValueError(
            f"The checkpoint holds several sets of weights that fit the model: {choices}. Pass a mapping with the one "
            "that you mean. torch.load(path, mmap=True) opens the file without reading it."
        )
    return _Attempt(model, closest.reading)


def _attempt(model: nn.Module, reading: Reading) -> "_Attempt":
    """Only an attempt that is complete is sure not to have been undone."""
    attempts = []
    for form in with_conversion(model, reading):
        attempts.append(_Attempt(model, form))
        if attempts[-1].is_complete:
            return attempts[-1]
        attempts[-1].trial.undo()
    return min(attempts, key=_Attempt.shortfall)


class _Attempt:
    """One reading, loaded into the model."""

    def __init__(self, model: nn.Module, reading: Reading) -> None:
        self.model, self.reading, self.trial = model, reading, Trial(model)
        try:
            self.trial.run(reading.state(model), reading.versions)
        except BaseException:
            self.trial.undo()
            raise
        self._ties = transformers.declared_ties(model)
        by_tensor: dict[int, list[Target]] = defaultdict(list)
        for target in self.trial.targets:
            by_tensor[id(target.tensor)].append(target)
        # Each list is the names of one tensor.
        tensors = [names for names in by_tensor.values() if not any(one.is_replaced for one in names)]
        self._fill_declared_ties(tensors)
        self.parameters = [names for names in tensors if not names[0].is_buffer]
        self.buffers = [names for names in tensors if names[0].is_buffer]
        self.needed = [names for names in self.parameters if names[0].tensor.is_meta] or self.parameters
        self.missing = [names for names in self.needed if not _recipes(names)]
        self.is_complete = not self.missing and self.trial.error is None

    def _fill_declared_ties(self, tensors: list[list[Target]]) -> None:
        found = {self._ties.get(one.name, one.name): one.recipe for names in tensors for one in names if one.recipe}
        for names in tensors if self._ties else ():
            for one in names if not _recipes(names) else ():
                recipe = found.get(self._ties.get(one.name, one.name))
                if recipe is not None and recipe.like.shape == one.tensor.shape:
                    one.recipe = recipe

    def shortfall(self) -> tuple[int, bool]:
        """A tensor that is there, but could not be made, is not missing."""
        unexplained = sum(not any(one.name in self.reading.failures for one in names) for names in self.missing)
        return unexplained, not self.is_complete

    def values(self) -> frozenset[Hashable]:
        """It is equal for two readings of the same tensors in a file."""
        return frozenset(recipe.memory for names in self.needed for recipe in _recipes(names))

    def judge(self) -> dict[int, Stored]:
        taken = [*self.needed, *self.buffers]
        recipes = [recipe for names in taken for recipe in _recipes(names)]
        unused = self._unused_keys()
        leftovers.refuse_dropped_scales(recipes, unused, _IF_QUANTIZED)
        for target in (one for names in taken if not _recipes(names) for one in names):
            if (failure := self.reading.failures.get(target.name)) is not None:
                raise type(failure)(f"{failure}{_if_quantized(unused)}") from failure
        if (error := self.trial.error) is not None:
            raise ValueError(f"The checkpoint does not fit the model: {error}{_if_quantized(unused)}") from error
        if self.missing:
            if self.reading.is_converted and self.reading.failures:
                raise next(iter(self.reading.failures.values()))
            place = f" {self.reading.label}" if self.reading.label else ""
            hint = f" It has {min(unused)!r}, which the model has not." if unused else ""
            raise ValueError(
                f"The checkpoint has no tensor {self.missing[0][0].name!r}{place}.{_if_quantized(unused) or hint}"
            )
        for names in self.needed:
            _require_parameter(names)
        filled = [one for names in self.needed for one in names if one.recipe]
        leftovers.refuse_dropped_biases(filled, self.reading.contents, set(unused))
        stored = self._share_ties(taken)
        leftovers.judge_missing_buffers(self.model, self._missing_buffers(), self.buffers)
        leftovers.warn_of_unused(self.model, unused)
        return stored

    def _unused_keys(self) -> list[str]:
        """Those that go into no tensor, and that no hook has taken."""
        contents, keys = self.reading.contents, self.reading.keys
        expected = {keys[name] for name in keys.keys() - self.trial.unexpected - self.reading.failures.keys()}
        used = (recipe for one in self.trial.targets if one.recipe for recipe in (one.recipe, *one.fills))
        outside = contents.keys_outside(used)
        return [key for key in (*outside, *contents.objects) if key not in expected]

    def _share_ties(self, tensors: list[list[Target]]) -> dict[int, Stored]:
        """Two keys that only share their bytes are no tie: that is how a layer is duplicated in a state dict."""
        tied_in_file = set(self.reading.contents.ties.values())
        shared: dict[Hashable, Stored] = {}
        matched: dict[int, Stored] = {}
        for names in tensors:
            if not (found := [(one.name, one.recipe) for one in names if one.recipe]):
                continue
            (name, recipe), tensor = found[0], names[0].tensor
            keys = recipe.memory.keys
            tie: Hashable = self._ties.get(name, name)
            if keys and all(key in tied_in_file for key, _ in keys):
                source = recipe.before_cast()
                tie = source.memory, source.like.storage_offset(), source.like.stride()
            stored = shared.setdefault((tie, keys, tensor.dtype, tensor.shape), Stored(name, recipe, tensor.dtype))
            _require_equal(found, tensor.dtype)
            _require_equal(_loaded_under_each_name(names[0].fills) if len(names) > 1 else [], tensor.dtype)
            matched[id(tensor)] = stored
        return matched

    def _missing_buffers(self) -> list[Target]:
        """If the nearest parameters keep their values, so may a buffer."""
        is_loaded: dict[str, bool] = {}  # by the name of each module that holds parameters
        needed = set(map(id, self.needed))
        for names in self.parameters:
            for target in names:
                prefix = target.name
                while prefix and not is_loaded.get(prefix := prefix.rpartition(".")[0]):
                    is_loaded[prefix] = id(names) in needed

        def is_beside_loaded(prefix: str) -> bool:
            while prefix and (prefix := prefix.rpartition(".")[0]) not in is_loaded:
                pass
            return is_loaded.get(prefix, True)

        lacking = (names[0] for names in self.buffers if not _recipes(names) and not names[0].tensor.is_meta)
        return [target for target in (*lacking, *self.trial.missing_sparse_buffers) if is_beside_loaded(target.name)]


def _recipes(names: list[Target]) -> list[Recipe]:
    return [one.recipe for one in names if one.recipe is not None]


def _if_quantized(unused: list[str]) -> str:
    key = next(filter(leftovers.looks_quantized, unused), None)
    return f" To judge by {key!r}, it is quantized. {_IF_QUANTIZED}" if key else ""


def _require_parameter(names: list[Target]) -> None:
    name, tensor = names[0].name, names[0].tensor
    if type(tensor) not in (nn.Parameter, torch.Tensor) or not _C.is_plain_data(tensor):
        raise TypeError(f"{name!r} is no plain dense parameter, and cannot be read from a checkpoint.")
    # Torch would cast it, but integers in the place of a floating-point weight are its quantized form.
    dtypes = [dtype for recipe in _recipes(names) for _, dtype in recipe.memory.keys]
    if tensor.is_floating_point() and dtypes and not any(one.is_floating_point for one in dtypes):
        raise ValueError(f"The checkpoint's {name!r} is {dtypes[0]}, but the model needs {tensor.dtype}.")


def _loaded_under_each_name(fills: list[Recipe]) -> list[tuple[str, Recipe]]:
    """A fill that is made from an earlier one is a hook's."""
    loaded, seen = [], set[Hashable]()
    for recipe in fills:
        if (keys := recipe.memory.keys) and seen.isdisjoint(keys):
            loaded.append((min(key for key, _ in keys), recipe))
        seen |= keys
    return loaded


def _require_equal(tied: list[tuple[str, Recipe]], dtype: torch.dtype) -> None:
    for name, recipe in tied[1:]:
        first, other = Stored(*tied[0], dtype), Stored(name, recipe, dtype)
        if recipe.memory is not tied[0][1].memory and not _have_equal_bytes(first, other):
            raise ValueError(
                f"The model ties {name!r} to {first.name!r}, but the checkpoint has different values for them. "
                "Build it without that tie, as with tie_word_embeddings=False, or use from_pretrained."
            )


def _have_equal_bytes(one: Stored, other: Stored) -> bool:
    return torch.equal(one.read().view(-1).view(torch.uint8), other.read().view(-1).view(torch.uint8))
