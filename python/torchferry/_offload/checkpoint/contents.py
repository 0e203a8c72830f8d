"""The tensors of a checkpoint, by key."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from torchferry._offload.checkpoint.recipe import Recipe, copy_of
from torchferry._offload.checkpoint.stored import naming


class NotATensorError(TypeError):
    pass


class Contents:
    """A recipe is made when it is first asked for, so an entry that the model does not need cannot fail."""

    def __init__(self, makers: Mapping[str, Callable[[], Recipe]] | None = None) -> None:
        self.makers = dict(makers or {})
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

    def keys_outside(self, recipes: Iterable[Recipe]) -> list[str]:
        """The keys of the tensors that go into none of `recipes`."""
        used = {key for recipe in recipes for key, _ in recipe.memory.keys}
        # The tensors that a file from torch.save ties have one recipe, which names only the first.
        used |= {key for key, recipe in self._recipes.items() if any(one in used for one, _ in recipe.memory.keys)}
        return [key for key in self.makers if key not in used]

    def update(self, shard: "Contents") -> None:
        self.makers |= shard.makers
        self.ties |= shard.ties


def contents_of_mapping(mapping: Mapping[str, Any]) -> Contents:
    keys = mapping.keys()  # the mapping itself need not be iterable
    return Contents({key: partial(_mapping_recipe, mapping, key) for key in keys if isinstance(key, str)})


def _mapping_recipe(mapping: Mapping[str, Any], key: str) -> Recipe:
    def get(like: torch.Tensor | None = None) -> torch.Tensor:
        tensor = mapping[key]
        if not isinstance(tensor, torch.Tensor):
            raise NotATensorError(f"it is a {type(tensor).__name__}, not a tensor.")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError("it has no dense values: it is on meta or sparse.")
        if like is not None and tensor.shape != like.shape:
            raise ValueError(f"its shape has changed from {tuple(like.shape)} to {tuple(tensor.shape)}.")
        return tensor.detach()

    like = torch.empty_like(get(), device="meta")
    return copy_of(partial(get, like), like, key)
