"""The tensors of a checkpoint, by key."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch

from torchferry._adapters.torch.state_dicts import versions_of
from torchferry._offload.checkpoint.deferred import DeferredTensor, defer, is_dense
from torchferry._offload.checkpoint.recipe import Recipe, copy_of
from torchferry._offload.checkpoint.stored import naming
from torchferry._offload.weights.parts import is_wrapper


class Contents:
    """One state dict. A recipe is made when it is first asked for, so an unneeded key cannot fail."""

    def __init__(self, makers: Mapping[str, Callable[[], Recipe]] | None = None) -> None:
        self.makers = dict(makers or {})
        self.objects: dict[str, Any] = {}  # the values that are no plain tensors; those in them may be deferred
        self.nested: dict[str, Callable[[], Contents]] = {}  # the objects that may be state dicts themselves
        self.versions: Mapping[str, Any] | None = None
        self.ties: dict[str, str] = {}  # from a name that was left out to the key of the same tensor
        self.folder_has_config = False
        self._recipes: dict[str, Recipe] = {}

    def recipe(self, key: str) -> Recipe:
        key = key if key in self.makers else self.ties[key]
        if key not in self._recipes:
            try:
                self._recipes[key] = self.makers[key]()
            except Exception as error:
                raise naming(key, error) from error
        return self._recipes[key]

    def deferred(self, failures: dict[str, Exception] | None = None) -> dict[str, Any]:
        """The state dict, with deferred tensors. Keys that cannot be read go into `failures`, if that is given."""
        state = dict(self.objects)
        for key in self.makers:
            try:
                state[key] = defer(self.recipe(key))
            except Exception as error:
                if failures is None:
                    raise
                failures[key] = error.with_traceback(None)
        return state

    def keys_outside(self, recipes: Iterable[Recipe]) -> list[str]:
        """The keys of the tensors that go into none of `recipes`."""
        used = {key for recipe in recipes for key, _ in recipe.memory.keys}
        # The tensors that a file from torch.save ties have one recipe, which names only the first.
        used |= {key for key, recipe in self._recipes.items() if any(one in used for one, _ in recipe.memory.keys)}
        return [key for key in self.makers if key not in used]

    def update(self, shard: "Contents") -> None:
        self.makers |= shard.makers
        self.objects |= shard.objects
        self.nested |= shard.nested
        self.ties |= shard.ties
        self.versions = {**(self.versions or {}), **shard.versions} if shard.versions else self.versions


def contents_of_mapping(mapping: Mapping[str, Any], are_files: bool = False) -> Contents:
    """Each value is fetched now, and again when it is read. With `are_files`, its tensors are deferred ones."""
    contents = Contents()
    contents.versions = versions_of(mapping)
    keys = mapping.keys()  # the mapping itself need not be iterable
    for key in (key for key in keys if isinstance(key, str)):
        try:
            value = mapping[key]
        except Exception as error:
            contents.makers[key] = partial(raise_again, error.with_traceback(None))
            continue
        if are_files and isinstance(value, DeferredTensor):
            contents.makers[key] = partial(lambda known: known, value.recipe)
        elif isinstance(value, torch.Tensor) and is_dense(value) and not is_wrapper(value):
            contents.makers[key] = _mapping_recipe(mapping, key, value)
        else:
            contents.objects[key] = value
            if isinstance(value, Mapping):
                contents.nested[key] = partial(contents_of_mapping, value, are_files)
    return contents


def raise_again(error: Exception) -> NoReturn:
    raise error


def _mapping_recipe(mapping: Mapping[str, Any], key: str, first: torch.Tensor) -> Callable[[], Recipe]:
    if first.is_meta:
        return partial(raise_again, ValueError("it has no values: it is on meta."))
    shape = first.shape

    def get() -> torch.Tensor:
        tensor: torch.Tensor = mapping[key]
        if tensor.shape != shape:
            raise ValueError(f"its shape has changed from {tuple(shape)} to {tuple(tensor.shape)}.")
        return tensor.detach()

    recipe = copy_of(get, first, key)
    return lambda: recipe
