"""One tensor of a model, as a checkpoint holds it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from torchferry import _C
from torchferry._adapters.torch.tensors import DisableAutocast
from torchferry._offload.checkpoint.recipe import Recipe


class Stored:
    """It holds no values, and no reference to the model. Tied tensors share one."""

    def __init__(self, name: str, recipe: Recipe, dtype: torch.dtype) -> None:
        self.name = name
        # Not empty only if these bytes, in order, are the contiguous tensor in the model's shape, before one cast.
        source = recipe.before_cast() if recipe.like.dtype == dtype else recipe
        self.ranges: list[_C.FileRange] = list(source.ranges())
        self.dtype_in_file = source.like.dtype
        self.after_read: Callable[[], object] | None = None
        self._recipe = recipe
        self._dtype = dtype

    def read(self) -> torch.Tensor:
        """Returns a new contiguous CPU tensor in the model's shape and dtype. Any thread may call it."""
        with self.reading(), torch.inference_mode(False), torch.no_grad(), DisableAutocast():
            values = self._recipe.evaluate()
            is_whole = values.is_contiguous() and values.nbytes == values.untyped_storage().nbytes()
            return values.to(self._dtype, copy=not is_whole, memory_format=torch.contiguous_format)

    def after_casts(self, dtypes: Sequence[torch.dtype]) -> "Stored":
        recipe = self._recipe
        for dtype in (self._dtype, *dtypes):
            recipe = Recipe(torch.empty(recipe.like.shape, dtype=dtype, device="meta"), recipe.copied_as(dtype))
        return Stored(self.name, recipe, recipe.like.dtype)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise naming(self.name, error) from error
        if (after_read := self.after_read) is not None:
            after_read()


def naming(name: str, error: Exception) -> Exception:
    """An error like `error` that says which tensor was wanted."""
    message = f"Cannot read {name!r} from the checkpoint: {error}"
    try:
        return type(error)(message)
    except Exception:
        return RuntimeError(message)
