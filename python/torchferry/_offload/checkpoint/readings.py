"""The ways in which a checkpoint may hold a model's state dict: as it is, nested, under a prefix, or converted."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from torchferry._adapters import diffusers, transformers
from torchferry._adapters.torch.state_dicts import COMPILED_PART, PARALLEL_PREFIX
from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.deferred import DeferredTensor

library_lock = threading.RLock()  # held while a library's functions are patched

_MOST_GUESSES = 16  # of nested dicts, and of prefixes in each
_DEEPEST_NESTING = 2
_LONGEST_PREFIX = 4  # in names of modules


@dataclass
class Reading:
    contents: Contents
    place: str = ""  # as the user would index the loaded file
    prefix: str = ""  # that the model's keys have there
    rename: Callable[[str], str | None] = lambda key: key  # None for a key of something else
    is_converted: bool = False  # by transformers, as `from_pretrained` does
    failures: dict[str, Exception] = field(default_factory=dict)  # by name, for the tensors that could not be made
    keys: dict[str, str] = field(default_factory=dict)  # by the names that the model gets

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.place, self.prefix and f"under the prefix {self.prefix!r}")))

    @property
    def versions(self) -> dict[str, Any] | None:
        noted = ((self.rename(f"{path}.") if path else "", one) for path, one in (self.contents.versions or {}).items())
        return {path[:-1]: one for path, one in noted if path is not None} or None

    def state(self, model: nn.Module) -> dict[str, Any]:
        """Its tensors are deferred. This fills `failures` and `keys`."""
        unreadable: dict[str, Exception] = {}
        given = self.contents.deferred(unreadable)
        given |= {alias: given[key] for alias, key in self.contents.ties.items() if key in given}
        self.keys = {name: key for key in [*given, *unreadable] if (name := self.rename(key)) is not None}
        diffusers.rename_older_keys(model, self.keys)
        self.failures = {name: unreadable[key] for name, key in self.keys.items() if key in unreadable}
        state = {name: given[key] for name, key in self.keys.items() if key in given}
        if not self.is_converted:
            return state
        tensors = {name: one for name, one in state.items() if isinstance(one, DeferredTensor)}
        with library_lock:
            converted, reasons = transformers.convert(model, dict(tensors))
        self.keys = {name: key for name, key in self.keys.items() if name in state and name not in tensors}
        self.failures |= {
            name: ValueError(f"Cannot read {name!r} from the checkpoint: {why}") for name, why in reasons.items()
        }
        loaded = {name: one for name, one in converted.items() if isinstance(one, DeferredTensor)}
        return {name: state[name] for name in self.keys} | loaded


def with_conversion(model: nn.Module, reading: Reading) -> list[Reading]:
    """In the order to try. A library's folder may use the model's name for a tensor that must still be transposed."""
    if not _converts(model):
        return [reading]
    converted = replace(reading, is_converted=True)
    return [converted, reading] if reading.contents.folder_has_config else [reading, converted]


def other_readings(model: nn.Module, contents: Contents) -> Iterator[Reading]:
    """For a checkpoint whose keys are not the model's as they are."""
    names = {_unwrapped(name): name for name in model.state_dict(keep_vars=True)}
    for place, inner in _dicts_in(contents, "", _DEEPEST_NESTING):
        keys = list(inner.makers)
        bare = list(map(_unwrapped, keys))
        found = Counter(prefix for key in bare for prefix in _prefixes_of(key, names))
        prefixes = [prefix for prefix, _ in found.most_common(_MOST_GUESSES)]
        is_wrapped = bare != keys or any(name != own for name, own in names.items())
        for prefix in [""] * bool(keys and (place or is_wrapped)) + prefixes:
            yield Reading(inner, place, prefix, _renaming(prefix, "", names))
        # A base model's checkpoint, for a model with a head. A library that converts does this itself.
        base = f"{transformers.base_model_prefix(model)}."
        if not _converts(model) and any(base + key in names for key in bare):
            yield Reading(inner, place, "", _renaming("", base, names))


def _prefixes_of(key: str, names: dict[str, str]) -> Iterator[str]:
    """Those without which the key is one of the model's names. A wrapper's part after a prefix makes no other."""
    rest, found = key, None
    for _ in range(min(key.count("."), _LONGEST_PREFIX)):
        rest = rest.partition(".")[2]
        if (name := _unwrapped(rest)) in names and name != found:
            found = name
            yield key.removesuffix(rest)


def _converts(model: nn.Module) -> bool:
    return transformers.is_model(model) and transformers.converts_on_load()


def _dicts_in(contents: Contents, place: str, depth: int) -> Iterator[tuple[str, Contents]]:
    yield place, contents
    for key, open_inner in list(contents.nested.items())[:_MOST_GUESSES] if depth > 0 else ():
        yield from _dicts_in(open_inner(), f"{place}[{key!r}]", depth - 1)


def _unwrapped(key: str) -> str:
    return key.replace(COMPILED_PART, "").removeprefix(PARALLEL_PREFIX)


def _renaming(removed: str, added: str, names: dict[str, str]) -> Callable[[str], str | None]:
    def rename(key: str) -> str | None:
        if not (key := _unwrapped(key)).startswith(removed):
            return None
        key = _unwrapped(key[len(removed) :]) if removed else key
        return names.get(added + key) or names.get(key, key)

    return rename
