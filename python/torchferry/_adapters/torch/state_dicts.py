"""How a module loads a state dict."""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules import batchnorm
from torch.nn.modules import module as torch_module

from torchferry._adapters.torch import TORCH

TORCH.require("loading a state dict")

# The parts of a key that wrappers add: DataParallel and DDP at its start, and torch.compile anywhere.
PARALLEL_PREFIX, COMPILED_PART = "module.", "_orig_mod."


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == torch_module._EXTRA_STATE_KEY_SUFFIX


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def is_running_statistic(module: nn.Module, buffer: str) -> bool:
    return isinstance(module, batchnorm._NormBase) and buffer in ("running_mean", "running_var")


def versions_of(state: object) -> Mapping[str, Any] | None:
    """What `state_dict` has noted of each module, for its load hooks."""
    return getattr(state, "_metadata", None)


def load_state(model: nn.Module, state: Mapping[str, Any], versions: Mapping[str, Any] | None) -> Any:
    """Does `model.load_state_dict(state, strict=False)`, and returns its result.

    Torch's own loop searches all of a container's keys for each child, which is quadratic. This one hands each module
    the same keys, and leaves all else to it.
    """
    given: Any = OrderedDict(state)
    if versions is not None:
        given._metadata = versions
    if type(model).load_state_dict is not nn.Module.load_state_dict:
        arguments = inspect.signature(model.load_state_dict).parameters.values()
        has_strict = any(one.name == "strict" or one.kind == one.VAR_KEYWORD for one in arguments)
        return model.load_state_dict(given, strict=False) if has_strict else model.load_state_dict(given)
    found: Any = torch_module._IncompatibleKeys([], [])
    errors: list[str] = []

    def load(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        noted = (versions or {}).get(prefix[:-1], {})
        module._load_from_state_dict(own, prefix, noted, True, found.missing_keys, found.unexpected_keys, errors)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in own.items() if module._modules else ():
            if key.startswith(prefix) and (end := key.find(".", len(prefix))) >= 0:
                by_child[key[len(prefix) : end]][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, found)

    load(model, given, "")
    if errors:
        raise RuntimeError(errors[0])
    return found
