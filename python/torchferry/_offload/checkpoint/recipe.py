"""Recipes, which say how to make a tensor from a checkpoint and hold none of its values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from torchferry import _C

Ranges = Sequence[_C.FileRange]

# A result is computed anew for each use, so a loop that reuses its results would take exponential time at every read,
# and a long chain would overflow the stack. Past these limits a result is computed once, and kept.
_MOST_OPERATIONS_PER_INPUT, _DEEPEST = 256, 200


@dataclass(frozen=True, eq=False)
class Storage:
    """How to fill the storage of a tensor."""

    fill: Callable[[], torch.Tensor]  # returns a CPU tensor over a new storage with these bytes
    keys: frozenset[tuple[str, torch.dtype]]  # the keys and dtypes of the checkpoint's tensors that go into it
    ranges: Ranges = ()  # its bytes, if they lie in files just as they are
    cast_of: "tuple[Recipe, torch.dtype] | None" = None  # if it holds just that tensor, contiguous, in that dtype
    operations: int = 0  # that a fill runs, where one that is used twice counts twice
    depth: int = 0  # of their nesting
    breadth: int = 1  # the most keys or inputs that any of them has


@dataclass(frozen=True, eq=False)
class Recipe:
    like: torch.Tensor  # on meta, with the tensor's dtype, and its shape, strides and offset in `memory`
    memory: Storage

    def ranges(self) -> Ranges:
        """The bytes of the tensor, if it is contiguous and lies in files just as it is."""
        like, ranges = self.like, self.memory.ranges
        if not like.is_contiguous():
            return ()
        return ranges if len(ranges) == 1 and 0 < ranges[0].bytes == like.nbytes else self._spanned_ranges()

    def before_cast(self) -> "Recipe":
        """The tensor of which this one is only a cast, or else this one."""
        source, like = self.memory.cast_of, self.like
        if source is None or (like.numel(), like.dtype) != (source[0].like.numel(), source[1]):
            return self
        return source[0] if like.is_contiguous() else self

    def copied_as(self, dtype: torch.dtype) -> Storage:
        """The storage of a contiguous copy."""
        like = self.like
        if like.dtype == dtype and like.is_contiguous() and like.nbytes == like.untyped_storage().nbytes():
            return self.memory

        def fill() -> torch.Tensor:
            return self.evaluate().to(dtype, copy=True, memory_format=torch.contiguous_format)

        return (
            computed(fill, [self], self.ranges()) if like.dtype == dtype else computed(fill, [self], (), (self, dtype))
        )

    def evaluate(self) -> torch.Tensor:
        """Returns a CPU tensor that shares its memory with no other."""
        like, cast = self.like, self.memory.cast_of
        if ranges := self._spanned_ranges():
            return _read(ranges).view(like.dtype).as_strided(like.shape, like.stride())
        is_part_of_cast = cast is not None and cast[1] == like.dtype and like.numel() < cast[0].like.numel()
        if cast is not None and is_part_of_cast and like.is_contiguous() and (whole := cast[0].like).is_contiguous():
            part = whole.as_strided(like.shape, like.stride(), whole.storage_offset() + like.storage_offset())
            return Recipe(part, cast[0].memory).evaluate().to(like.dtype)
        return view_like(like, self.memory.fill())

    def _spanned_ranges(self) -> Ranges:
        like = self.like
        if not self.memory.ranges or like.numel() == 0:
            return ()
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
        return cut(self.memory.ranges, [int(like.storage_offset()) * like.itemsize, span * like.itemsize])[1]


@dataclass(frozen=True, eq=False)
class Write:
    """Fills a storage as it was `before`, and changes that tensor in it. A chain of these runs without recursion."""

    before: Recipe
    change: Callable[[torch.Tensor], object]

    def __call__(self) -> torch.Tensor:
        chain = [self]
        while isinstance(fill := chain[-1].before.memory.fill, Write):
            chain.append(fill)
        owner = fill()
        for write in reversed(chain):
            write.change(view_like(write.before.like, owner))
        return owner


def computed(
    fill: Callable[[], torch.Tensor],
    inputs: Sequence[Recipe],
    ranges: Ranges = (),
    cast_of: tuple[Recipe, torch.dtype] | None = None,
) -> Storage:
    """The storage that one operation makes of `inputs`."""
    keys = frozenset().union(*(one.memory.keys for one in inputs))
    if ranges:
        return Storage(fill, keys, ranges, cast_of)
    earlier = fill.before if isinstance(fill, Write) else None
    operations = 1 + sum(one.memory.operations for one in inputs)
    depth = max((one.memory.depth + (one is not earlier) for one in inputs), default=0)
    breadth = max(len(keys), len(inputs), *(one.memory.breadth for one in inputs))
    if operations > _MOST_OPERATIONS_PER_INPUT * breadth or depth > _DEEPEST:
        return held_in_memory(fill(), keys)
    return Storage(fill, keys, ranges, cast_of, operations, depth, breadth)


def held_in_memory(values: torch.Tensor, keys: frozenset[tuple[str, torch.dtype]]) -> Storage:
    """The storage of `values`, with whatever it holds when it is read."""
    return Storage(torch.empty(0, dtype=torch.uint8, device="cpu").set_(values.untyped_storage()).clone, keys)


def view_like(like: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """The view of `owner`'s storage that has the dtype and geometry of `like`."""
    view = torch.empty(0, dtype=like.dtype, device="cpu")
    return view.set_(owner.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def cut(ranges: Ranges, sizes: Iterable[int]) -> list[list[_C.FileRange]]:
    """Cuts ranges, laid end to end, into consecutive parts of `sizes` bytes."""
    parts: list[list[_C.FileRange]] = []
    index = start = 0
    for size in sizes:
        parts.append([])
        while size > 0:
            taken = min(size, ranges[index].bytes - start)
            parts[-1].append(ranges[index].part(start, taken))
            size -= taken
            index, start = (index + 1, 0) if start + taken == ranges[index].bytes else (index, start + taken)
    return parts


def _read(ranges: Ranges) -> torch.Tensor:
    values = torch.empty(sum(one.bytes for one in ranges), dtype=torch.uint8, device="cpu")
    _C.read_ranges(list(ranges), values)
    return values


def in_file(key: str, like: torch.Tensor, storage: _C.FileRange) -> Recipe:
    return Recipe(like, Storage(partial(_read, [storage]), frozenset({(key, like.dtype)}), [storage]))


def copy_of(get: Callable[[], torch.Tensor], like: torch.Tensor, key: str | None = None) -> Recipe:
    """A recipe that copies the tensor which `get` returns, and which has the shape and dtype of `like`."""
    like = torch.empty(like.shape, dtype=like.dtype, device="meta")
    keys = frozenset(() if key is None else {(key, like.dtype)})
    return Recipe(like, Storage(lambda: torch.empty_like(like, device="cpu").copy_(get()), keys))
