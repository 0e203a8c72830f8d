"""Matches the names of a model's tensors to the keys of a checkpoint."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from torchferry._adapters import diffusers, transformers
from torchferry._offload.checkpoint import conversions
from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.recipe import Recipe


def named_tensors(
    model: nn.Module, table_of: Callable[[nn.Module], dict[str, Any]]
) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Yields each name of a tensor in these tables, with the module and the attribute that hold it, and the tensor."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in dict.items(table_of(module)):
            name = f"{prefix}.{attribute}" if prefix else attribute
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name!r} has no shape yet. Run the model once before you offload it.")
            if tensor is not None:
                yield name, module, attribute, tensor


class Names:
    """`needed` has the names of each tensor that must be found. One of them is enough."""

    def __init__(self, model: nn.Module, names: list[str], needed: list[list[str]], contents: Contents) -> None:
        self._keys = _keys_by_name(model, names, contents)
        self._contents = contents
        self._converted: dict[str, Recipe] = {}
        self.failures: dict[str, str] = {}  # why the library could not make a tensor
        self._ties = transformers.declared_ties(model)
        if conversions.is_converted_on_load(model):
            self._convert_if_better(model, needed)

    def _convert_if_better(self, model: nn.Module, needed: list[list[str]]) -> None:
        """Takes the library's renaming and fusing, unless the keys as they are serve more of the needed tensors."""

        def count(found: Collection[str]) -> int:
            return sum(any(name in found for name in self.with_declared_ties(aliases)) for aliases in needed)

        # A folder from save_pretrained may use the model's name for a tensor that the loader still has to transpose.
        is_complete = count(self._keys) == len(needed)
        if is_complete and not self._contents.folder_has_config:
            return
        converted, failures = conversions.convert(model, self._contents, skip_unreadable=is_complete)
        if count(converted.keys() | failures.keys()) >= count(self._keys):
            self._keys, self._converted, self.failures = {}, converted, failures

    def with_declared_ties(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        sources = {source for target, source in self._ties.items() if target in names or source in names}
        return [*names, *sorted(sources), *(target for target, source in self._ties.items() if source in sources)]

    def tie_of(self, name: str) -> str:
        """A key that is equal for the names that the model's configuration or the file's metadata ties."""
        name = self._ties.get(name, name)
        key = self._keys.get(name, name)
        return self._contents.ties.get(key, key)

    def recipe(self, name: str) -> Recipe | None:
        return self._contents.recipe(self._keys[name]) if name in self._keys else self._converted.get(name)

    def unused_keys(self) -> list[str]:
        used = {self._contents.ties.get(key, key) for key in self._keys.values()} | set(self._keys.values())
        return [key for key in self._contents.keys_outside(self._converted.values()) if key not in used]


def _keys_by_name(model: Any, names: list[str], contents: Contents) -> dict[str, str]:
    keys = {key: key for key in [*contents.makers, *contents.ties]}
    diffusers.rename_older_keys(model, keys)
    # The keys are the names as they are, or with the base model's prefix added, or with it removed. One rule must
    # serve all names, or a head's `norm` could get the values of the base model's `norm`.
    readings = [{name: name for name in names}]
    if base := transformers.base_model_prefix(model):
        prefix = f"{base}."
        readings.append({name: prefix + name for name in names})
        shadowed = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        readings.append(
            {name: name.removeprefix(prefix) for name in names if name.startswith(prefix) or name not in shadowed}
        )
    return max(({name: keys[key] for name, key in reading.items() if key in keys} for reading in readings), key=len)
