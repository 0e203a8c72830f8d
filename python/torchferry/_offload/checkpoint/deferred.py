"""A tensor that records what is done to it in place of doing it.

A library's loader is given these for the tensors of a checkpoint. It renames, casts, stacks and splits them as always,
and each parameter that comes out holds the recipe for its values. So no conversion is written a second time here.
"""

import functools
import math
import weakref
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch

from torchferry import _C
from torchferry._adapters.torch.tensors import (
    NO_TORCH_FUNCTION,
    TO_COPY,
    make_subclass,
    make_wrapper_subclass,
    set_tensor_data,
    torch_function_of,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from torchferry._offload.checkpoint.recipe import (
    Ranges,
    Recipe,
    Storage,
    Write,
    computed,
    copy_of,
    cut,
    held_in_memory,
    view_like,
)

_aten = torch.ops.aten
_MOST_INTERLEAVED_RANGES = 4096  # more would mean reads of single rows


@dataclass(eq=False)
class _Shared:
    """What a deferred tensor shares with its views. A write gives it a new `memory`; earlier recipes keep the old."""

    memory: Storage
    fills: list[Recipe] | None = None  # that were copied over all of it, if those are being noted


class DeferredTensor(torch.Tensor):
    """Reports the CPU as its device. An operation that needs its values, such as `torch.equal`, reads them."""

    __slots__ = ("_ferry_like", "_ferry_shared")
    _ferry_like: torch.Tensor
    _ferry_shared: _Shared
    _ferry_class: type[torch.Tensor] | None = None  # that a library has made it an instance of

    __torch_function__ = NO_TORCH_FUNCTION

    @property
    def recipe(self) -> Recipe:
        return Recipe(self._ferry_like, self._ferry_shared.memory)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        other = values if isinstance(values, DeferredTensor) else defer(_recipe_of(values))
        set_tensor_data(self, other)
        self._ferry_like, self._ferry_shared = other._ferry_like, other._ferry_shared

    def tolist(self) -> Any:
        return self.recipe.evaluate().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The array may be written to, so its memory is this tensor's, until it dies unchanged."""
        shared, earlier = self._ferry_shared, self._ferry_shared.memory
        values = earlier.fill()
        held = shared.memory = held_in_memory(values, earlier.keys)

        def release() -> None:
            if shared.memory is held and torch.equal(held.fill(), held_in_memory(earlier.fill(), earlier.keys).fill()):
                shared.memory = earlier

        array = view_like(self._ferry_like, values).numpy(force=force)
        weakref.finalize(array, release).atexit = False
        return array

    def note_fills(self) -> list[Recipe]:
        """Returns a list that gets each tensor which is copied over this one from now on."""
        self._ferry_shared.fills = []
        return self._ferry_shared.fills

    def resize_(self, *size: Any, **options: Any) -> torch.Tensor:
        """Load hooks do this before the tensor is filled."""
        self.data = self.recipe.evaluate().resize_(*size, **options)
        return self

    def copy_(self, other: Any, non_blocking: bool = False) -> torch.Tensor:
        """A copy that fills the whole storage takes over the other tensor's recipe, and so its bytes in the files."""
        like = self._ferry_like
        if isinstance(other, torch.Tensor) and not is_dense(other):
            raise ValueError("A sparse or quantized tensor cannot fill a dense one.")
        fills_storage = like.is_contiguous() and like.nbytes == like.untyped_storage().nbytes()
        if not (fills_storage and isinstance(other, DeferredTensor) and other.shape == like.shape):
            return super().copy_(other)
        self._ferry_shared.memory = other.recipe.copied_as(like.dtype)
        if self._ferry_shared.fills is not None:
            self._ferry_shared.fills.append(other.recipe)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = defer(self.recipe).requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = (args, kwargs or {})
        written = tree_leaves(list(written_arguments(operator, *call)))
        if any(isinstance(one, DeferredTensor) for one in written):
            return _write(operator, call, written)
        result = None if written else _record(operator, call)
        return _run(operator, tree_map_only(DeferredTensor, _recipe_of, call)) if result is None else result


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def defer(recipe: Recipe) -> DeferredTensor:
    return _view(recipe.like, _Shared(recipe.memory))


@functools.cache
def _deferred_class(cls: type[torch.Tensor]) -> type[DeferredTensor]:
    if issubclass(cls, DeferredTensor):
        return cls
    return type(cls.__name__, (DeferredTensor, cls), {"_ferry_class": cls} | torch_function_of(cls))


def make_subclass_or_defer(cls: type[torch.Tensor], data: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Takes the place of torch's function, with which a quantizer gives a tensor a class of its own."""
    if isinstance(data, DeferredTensor):
        return _view(data._ferry_like, data._ferry_shared, _deferred_class(cls))
    own = cls._ferry_class or torch.Tensor if issubclass(cls, DeferredTensor) else cls
    return make_subclass(own, data, *args, **kwargs)


def _view(like: torch.Tensor, shared: _Shared, cls: type[DeferredTensor] = DeferredTensor) -> DeferredTensor:
    tensor: DeferredTensor = make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=torch.device("cpu")
    )
    _C.forbid_memory(tensor, "This tensor is still in its checkpoint. Load the model first, and then offload it.")
    tensor._ferry_like, tensor._ferry_shared = like, shared
    return tensor


def _recipe_of(tensor: torch.Tensor) -> Recipe:
    if isinstance(tensor, DeferredTensor):
        return tensor.recipe
    values = tensor.detach().clone()
    return copy_of(lambda: values, values)


def _run(operator: Any, call: Any) -> Any:
    args, kwargs = tree_map_only(Recipe, Recipe.evaluate, call)
    return operator(*args, **kwargs)


def _recipes_in(call: Any) -> list[Recipe]:
    return [one for one in tree_leaves(call) if isinstance(one, Recipe)]


def _record(operator: Any, call: Any) -> Any:
    """Returns deferred results, or None if the operator has to run now."""
    leaves = tree_leaves(call)
    tensors = [one for one in leaves if isinstance(one, torch.Tensor)]
    devices = {one.type for one in chain(leaves, (one.device for one in tensors)) if isinstance(one, torch.device)}
    if not devices <= {"cpu", "meta"} or torch.Tag.nondeterministic_seeded in operator.tags:
        return None
    on_meta = tree_map_only(torch.device, lambda _: torch.device("meta"), call)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda one: one._ferry_like if isinstance(one, DeferredTensor) else one.to("meta"), on_meta
    )
    try:
        likes = operator(*args, **kwargs)
    except RuntimeError:  # the result depends on the values, or running it will give the proper error
        return None
    if "meta" in devices:
        return likes
    outputs = tree_leaves(likes)
    if not all(isinstance(one, torch.Tensor) for one in outputs):
        return None

    inputs = {
        one._ferry_like.untyped_storage(): one._ferry_shared for one in tensors if isinstance(one, DeferredTensor)
    }

    def result(like: torch.Tensor) -> DeferredTensor:
        if like.untyped_storage() in inputs:
            return _view(like, inputs[like.untyped_storage()])
        index = next(index for index, one in enumerate(outputs) if one is like)
        recipes = tree_map_only(torch.Tensor, _recipe_of, call)
        fill = partial(_fill, operator, recipes, index, like)
        ranges = _ranges_after(operator, recipes, like)
        is_cast = operator is TO_COPY and like.is_contiguous() and not ranges
        cast_of = (recipes[0][0], like.dtype) if is_cast else None
        return _view(like, _Shared(computed(fill, _recipes_in(recipes), ranges, cast_of)))

    return tree_map_only(torch.Tensor, result, likes)


def _fill(operator: Any, call: Any, index: int, like: torch.Tensor) -> torch.Tensor:
    values: torch.Tensor = tree_leaves(_run(operator, call))[index]
    if (values.dtype, values.stride(), values.storage_offset()) == (like.dtype, like.stride(), like.storage_offset()):
        return values
    storage = torch.empty(like.untyped_storage().nbytes(), dtype=torch.uint8, device="cpu")
    return view_like(like, storage).copy_(values)


def _ranges_after(operator: Any, call: Any, result: torch.Tensor) -> Ranges:
    """The bytes of `result`, if the operator only copies or joins bytes that lie in files, as fusing experts does."""
    args, kwargs = call
    if operator.overloadpacket in (_aten.clone, TO_COPY.overloadpacket):
        parts, dim = [args[0]], 0
    elif operator in (_aten.cat.default, _aten.stack.default):
        parts, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
    else:
        return ()
    ranges = [part.ranges() if part.like.dtype == result.dtype else () for part in parts]
    rows = math.prod(result.shape[:dim])
    if not all(ranges) or not result.is_contiguous() or (rows > 1 and rows * len(parts) > _MOST_INTERLEAVED_RANGES):
        return ()
    cuts = [cut(whole, [part.like.nbytes // rows] * rows) for part, whole in zip(parts, ranges, strict=True)]
    return [one for row in zip(*cuts, strict=True) for part in row for one in part]


def _write(operator: Any, call: Any, written: list[Any]) -> DeferredTensor:
    target: DeferredTensor = written[0]
    if len(written) > 1 or torch.Tag.inplace_view in operator.tags:
        raise NotImplementedError(
            f"The loader applies {operator} to a weight, which needs it in memory. Load the model first, and then "
            "offload it."
        )
    before = target.recipe
    recipes = tree_map_only(torch.Tensor, lambda one: before if one is target else _recipe_of(one), call)

    def change(values: torch.Tensor) -> None:
        _run(operator, tree_map_only(Recipe, lambda one: values if one is before else one, recipes))

    memory = computed(Write(before, change), _recipes_in(recipes))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags  # every read must give the same numbers
    target._ferry_shared.memory = held_in_memory(memory.fill(), memory.keys) if is_random else memory
    return target
