"""The function that takes the place of a module's `forward`. Unlike hooks, it sees direct calls too.

Dynamo traces all of this, so it is kept plain.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import nn

from torchferry._adapters.torch.dynamo import is_allowed_in_graph
from torchferry._adapters.torch.modules import rnn_weight_cache
from torchferry._offload.weights.placeholder import OffloadedWeight
from torchferry._offload.weights.unit import Scope
from torchferry._support.patches import Patches

Function = Callable[..., Any]


class Entrance(Protocol):
    scopes: Sequence[Scope]
    own_forward: Function | None  # None for that of the module's class

    def enter(self, run: Function, /, *args: Any, **kwargs: Any) -> Any: ...


def own_forward_of(module: nn.Module) -> Function | None:
    if "forward" not in vars(module) and is_allowed_in_graph(type(module)):
        return partial(_forward_of_marked_class, type(module).forward, module)
    return vars(module).get("forward")


def make_forward(call: Entrance, cls: Any) -> Function:
    run = _own_forward_for(cls)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for scope in call.scopes:
            if scope.tensors is None:
                return call.enter(partial(run, call.own_forward, self), *args, **kwargs)
        if call.own_forward is None:
            return type(self).forward(self, *args, **kwargs)  # looked up now, since it may have been patched
        return call.own_forward(*args, **kwargs)

    forward.__code__ = _code_for(cls, forward.__code__)
    return functools.update_wrapper(forward, cls.forward, updated=())


def _own_forward(own: Function | None, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


def _forward_of_marked_class(known: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return (known if torch.compiler.is_dynamo_compiling() else type(module).forward)(module, *args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _code_for(cls: Any, code: Any) -> Any:
    """Dynamo keeps a few compiled forms per code object, so each class gets a copy of its own."""
    return code.replace(co_name=f"{cls.__name__}.forward")


def _own_forward_for(cls: Any) -> Function:
    return FunctionType(_code_for(cls, _own_forward.__code__), globals())


def fetch_if_offloaded(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, OffloadedWeight) else leaf


def run_recurrent(module: nn.Module, own: Function | None, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A recurrent layer keeps a list of its weights. During the call, and only then, that holds the real tensors."""
    with lock, Patches() as patches:
        for name, value in rnn_weight_cache(module, fetch_if_offloaded).items():
            patches.set(module, name, value)
        return _own_forward(own, module, *args, **kwargs)
