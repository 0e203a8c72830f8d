"""Tensor subclasses, and the operators that reach their `__torch_dispatch__`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from torchferry._adapters.torch import TORCH

TORCH.require("tensors without memory")

DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
DisableAutocast = torch._C._DisableAutocast  # leaving `torch.autocast` would clear the cache of other threads too
make_subclass = torch.Tensor._make_subclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
swap_tensor_impl = torch._C._swap_tensor_impl
set_tensor_data = vars(torch._C.TensorBase)["data"].__set__  # bypasses a subclass's own `data`
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
TO_COPY = torch.ops.aten._to_copy.default
LOOKUPS_IN_BAGS = (torch.ops.aten._embedding_bag.default, torch.ops.aten._embedding_bag_forward_only.default)

MAKE_SUBCLASS = "_make_subclass"
IS_PARAMETER = "_is_param"  # the attribute that makes any tensor an instance of nn.Parameter


def torch_function_of(cls: type[torch.Tensor]) -> dict[str, Any]:
    """The members with which a class that is derived from `cls` and another keeps the `__torch_function__` of `cls`."""

    def torch_function(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__torch_function__(func, tuple(cls if issubclass(one, cls) else one for one in types), args, kwargs)

    has_own = any("__torch_function__" in vars(base) for base in cls.__mro__ if base not in torch.nn.Parameter.__mro__)
    return {"__torch_function__": classmethod(torch_function)} if has_own else {}


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory, without its class."""
    with DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


def copy_signs(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives `tensor` the flags that say that `like` is lazily conjugated or negated."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())


def contents_id(tensor: torch.Tensor) -> int:
    """A number that follows a tensor's contents through `swap_tensor_impl`."""
    return tensor._cdata


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def wait_for_collective(result: Any) -> None:
    """`result` is what an operator of the c10d namespace has returned."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject):
            torch.distributed.Work.unbox(leaf).wait()


def written_arguments(operator: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for position, formal in enumerate(operator._schema.arguments if operator._schema.is_mutable else ()):
        if formal.alias_info is not None and formal.alias_info.is_write:
            yield args[position] if position < len(args) else kwargs.get(formal.name)
