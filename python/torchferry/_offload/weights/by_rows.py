"""Lookups in a placeholder that send only their rows, and products with one that take it a piece at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchferry._adapters.torch.tensors import LOOKUPS_IN_BAGS
from torchferry._C import Access
from torchferry._offload.weights import parts
from torchferry._offload.weights.weight import Expression, StreamedWeight
from torchferry._transfer.to import to

aten = torch.ops.aten
_PADDING_POSITION = 8  # in a lookup in bags
# In inference mode these arrive whole.
_COMPOSITES = (aten.linear.default, aten.matmul.default, aten.embedding_bag.default, aten.embedding_bag.padding_idx)


class _Matrix(NamedTuple):
    """An operand that is all of a weight. It may be repeated along leading dimensions."""

    weight: StreamedWeight
    casts: tuple[torch.dtype, ...]
    is_transposed: bool

    def cast(self, rows: torch.Tensor) -> torch.Tensor:
        for dtype in self.casts:
            rows = rows.to(dtype)
        return rows


def is_by_rows(weight: StreamedWeight | None) -> bool:
    return weight is not None and weight.unit.access in (Access.LOOKUP, Access.PIECES)


def _matrix_in(value: Expression | None) -> _Matrix | None:
    if value is None or not is_by_rows(value.base.origin):
        return None
    base, like = value.base, value.base.like
    if isinstance(base, StreamedWeight):
        inner = None if base.streamer.has_lent([base.unit.number]) else _Matrix(base, (), False)
    elif inner := _matrix_in(base.cast_of):
        inner = inner._replace(casts=(*inner.casts, like.dtype))
    view = value.select(like)
    if inner is None or view.dim() < 2 or (view.dtype, view.storage_offset()) != (like.dtype, 0):
        return None
    repeats = zip(view.shape[:-2], view.stride()[:-2], strict=True)
    if view.is_conj() or view.is_neg() or any(size > 1 and stride != 0 for size, stride in repeats):
        return None
    geometry = (view.shape[-2:], view.stride()[-2:])
    if geometry == (like.shape[-2:], like.stride()[-2:]):
        return inner
    is_flipped = geometry == (like.shape[-2:][::-1], like.stride()[-2:][::-1])
    return inner._replace(is_transposed=not inner.is_transposed) if is_flipped else None


def _matrix_at(args: Any, position: int) -> _Matrix | None:
    return _matrix_in(getattr(args[position], parts.VALUE, None))


def _look_up(func: Any, args: Any, kwargs: Any) -> Any:
    is_select = func is aten.index_select.default
    matrix, position = _matrix_at(args, 0), 2 if is_select else 1
    if matrix is None or matrix.is_transposed or args[0].dim() != 2 or (is_select and args[1] != 0):
        return NotImplemented
    weight, ids = matrix.weight, args[position]
    streamer = weight.streamer
    if ids.numel() >= len(weight.like) and streamer.rows_per_piece([weight.unit.number]) is None:
        return NotImplemented  # the whole table can be loaded ahead, and the host need not wait
    if not (rows := streamer.rows_of(ids)):
        return NotImplemented
    on_host = streamer.read_rows(weight.index, rows), torch.tensor(rows, dtype=ids.dtype, device="cpu")
    values, known = to(on_host, args[0].device)
    args = [matrix.cast(values), *args[1:]]
    args[position] = torch.searchsorted(known, ids.to(known.device).contiguous()).to(ids.dtype)
    if func in LOOKUPS_IN_BAGS and len(args) > _PADDING_POSITION:
        padding = args[_PADDING_POSITION]
        args[_PADDING_POSITION] = rows.index(padding) if padding in rows else -1
    return func(*args, **kwargs)


def _multiply(func: Any, args: Any, kwargs: Any) -> Any:
    matrix = _matrix_at(args, -1)
    if matrix is None or kwargs or (*args[-2].shape[:-2], *args[-2].shape[-1:]) != args[-1].shape[:-1]:
        return NotImplemented
    streamer, units, count = matrix.weight.streamer, [matrix.weight.unit.number], len(matrix.weight.like)
    if (step := streamer.rows_per_piece(units)) is None:
        return NotImplemented
    x, shape = args[-2], (*args[-2].shape[:-1], args[-1].shape[-1])
    bias = args[0].clone().expand(shape) if func is aten.addmm.default else None  # it may be a placeholder too

    def for_each_piece(use: Callable[[slice, torch.Tensor], object]) -> None:
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            streamer.with_piece(
                units,
                list(range(count)[rows]),
                rows.stop == count,
                lambda pieces, rows=rows: use(rows, matrix.cast(pieces[0])),  # type: ignore[misc]
            )

    if matrix.is_transposed:  # each piece gives some of the outputs
        result = x.new_empty(shape)

        def product(rows: slice, piece: torch.Tensor) -> torch.Tensor:
            return x @ piece.t() if bias is None else torch.addmm(bias[:, rows], x, piece.t())

        for_each_piece(lambda rows, piece: result[..., rows].copy_(product(rows, piece)))
        return result
    total = x.new_zeros(shape, dtype=torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else None)
    for_each_piece(lambda rows, piece: total.add_(x[..., rows] @ piece))
    return (total if bias is None else total.add_(bias)).to(x.dtype)


def _decompose(func: Any, args: Any, kwargs: Any) -> Any:
    has_matrix = any(_matrix_at(args, position) for position in range(2))
    return func.decompose(*args, **kwargs) if has_matrix else NotImplemented


BY_ROWS: dict[Any, Callable[[Any, Any, Any], Any]] = {
    **dict.fromkeys((aten.embedding.default, aten.index_select.default, *LOOKUPS_IN_BAGS), _look_up),
    **dict.fromkeys((aten.mm.default, aten.bmm.default, aten.addmm.default), _multiply),
    **dict.fromkeys(_COMPOSITES, _decompose),
}
"""For each operator, a function of it and its arguments that gives its result, or else NotImplemented."""
