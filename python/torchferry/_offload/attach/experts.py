"""Reads from a call which experts it needs, and borrows only those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from torchferry import _C
from torchferry._adapters import transformers
from torchferry._adapters.torch.modules import TABLES
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.tables import tensors_in
from torchferry._offload.plan.rows import RowBlock, can_run_in_pieces
from torchferry._offload.weights import parts
from torchferry._offload.weights.placeholder import NO_MEMORY
from torchferry._offload.weights.weight import Expression, StreamedWeight
from torchferry._transfer.to import to

# With so many tokens per expert, a call touches nearly all. It takes them all, which can be loaded ahead of it.
_TOKENS_PER_STACKED_EXPERT = 4
_TOKENS_PER_SINGLE_EXPERT = 16  # the call of one says less about the others

Borrow = Callable[[list[int] | None], Any]
"""Runs the call with these rows of its experts, or with all. With no rows, the weights stay placeholders."""
Route = Callable[[Borrow, Any, Any], Any]


def route_for(block: RowBlock, attachment: Attachment, units: list[int]) -> Route:
    return _StackedExperts(block, attachment, units) if block.layer is block.module else _route_single


def _route_single(borrow: Borrow, args: Any, kwargs: Any) -> Any:
    """For an expert that is a module of its own. Some models call each, even with no tokens."""
    inputs = _C.leaves((args, kwargs))
    tokens = max((one.shape[:-1].numel() for one in inputs), default=1)
    if tokens == 0:
        try:
            return borrow([])  # a placeholder is not fetched for an empty result
        except RuntimeError as error:
            if NO_MEMORY not in str(error):  # a raw kernel needs the real weights
                raise
    return borrow(None if tokens >= _TOKENS_PER_SINGLE_EXPERT else [0])


class _StackedExperts:
    """For a module with transformers' experts interface."""

    def __init__(self, block: RowBlock, attachment: Attachment, units: list[int]) -> None:
        self._module, self._count, self._attachment = block.module, block.rows, attachment
        self._units = [unit for unit in units if attachment.units[unit].access == _C.Access.EXPERTS]
        self._planned_sizes, self._planned_forward = self._leading_sizes(), type(self._module).forward

    def _reads_rows_by_id(self) -> bool:
        """A parametrization may compute each expert from all of them. Since the plan was made, the user may also have
        given the module other code, or a view of a weight, whose rows have other numbers."""
        values = (vars(tensor).get(parts.VALUE) for _, _, tensor in tensors_in(self._module, recurse=False))
        has_views = any(value is not None and value.views for value in values)
        return type(self._module).forward is self._planned_forward and not (has_views or is_parametrized(self._module))

    def _leading_sizes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape[:1] for _, name, tensor in tensors_in(self._module, recurse=False)}

    def _can_run_in_pieces(self) -> bool:
        """Not once the user has removed or added experts."""
        return self._leading_sizes() == self._planned_sizes and can_run_in_pieces(self._module, self._count)

    def __call__(self, borrow: Borrow, args: Any, kwargs: Any) -> Any:
        streamer = self._attachment.streamer
        routing = transformers.routing_of(self._module, args, kwargs) if self._reads_rows_by_id() else None
        if routing is None or streamer.has_lent(self._units):
            return borrow(None)
        hidden, ids, weights = routing
        touches_all = ids.numel() >= _TOKENS_PER_STACKED_EXPERT * self._count
        step = streamer.rows_per_piece(self._units)
        if step is None and not streamer.has_slots and not touches_all:
            step = self._count  # such a device gets plain copies, so only a piece leaves rows out
        has_usual_shapes = hidden.dim() == ids.dim() == 2 and weights.shape == ids.shape
        if step is not None and not (has_usual_shapes and self._can_run_in_pieces()):
            step = None
        rows = None if touches_all and step is None else streamer.rows_of(ids)
        if not rows or rows[-1] >= self._count:  # an id beyond the experts stands for none, but may read any
            return borrow(None)
        return borrow(rows) if step is None else self._run_in_pieces(rows, step, hidden, ids, weights)

    def _weights(self) -> list[StreamedWeight]:
        return [weight for unit in self._units for weight in self._attachment.weights_of[unit]]

    def _run_in_pieces(
        self, rows: list[int], step: int, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Each piece of `step` experts gets the pairs of a token and one of those experts, as tokens of their own."""
        places = torch.searchsorted(torch.tensor(rows, device="cpu"), to(ids, "cpu").contiguous()).to(ids.dtype)
        if len(rows) <= step:
            return self._run_piece(rows, hidden, to(places, ids.device), weights)
        places = places.flatten()
        order = places.argsort(stable=True)
        counts = torch.bincount(places // step).tolist()
        pairs, local_ids, unsorted = to((order, places[order, None] % step, order.argsort()), ids.device)
        pieces = zip(pairs.split(counts), local_ids.split(counts), range(0, len(rows), step), strict=True)
        outputs = [
            self._run_piece(
                rows[start : start + step], hidden[some // ids.shape[1]], local, weights.reshape(-1, 1)[some]
            )
            for some, local, start in pieces
        ]
        by_token: torch.Tensor = torch.cat(outputs)[unsorted].unflatten(0, ids.shape)
        return by_token.sum(1).to(outputs[0].dtype)

    def _run_piece(self, rows: list[int], *routing: torch.Tensor) -> torch.Tensor:
        def revisions() -> list[int]:
            return [weight.streamer.revision(weight.index, rows) for weight in self._weights()]

        def run(*routing: torch.Tensor) -> Any:
            if revisions() != first:
                raise RuntimeError("An offloaded expert was modified by an inplace operation before its backward.")
            with_rows = partial(self._run_on, rows, routing, is_recorded)
            return self._attachment.streamer.with_piece(self._units, rows, True, with_rows)

        first = revisions()
        # A backward fetches the piece again, so that autograd keeps none of them meanwhile.
        differentiable = (*routing, *self._module.parameters())
        is_recorded = torch.is_grad_enabled() and any(one.requires_grad for one in differentiable)
        output: torch.Tensor = checkpoint(run, *routing, use_reentrant=False) if is_recorded else run(*routing)
        return output

    def _run_on(self, rows: list[int], routing: Any, is_recorded: bool, pieces: list[torch.Tensor]) -> Any:
        """Calls a twin of the module that has only these experts."""
        attachment = self._attachment
        by_value = {Expression(weight): piece for weight, piece in zip(self._weights(), pieces, strict=True)}

        def narrowed(tensor: torch.Tensor | None) -> torch.Tensor | None:
            if tensor is None or tensor.shape[:1] != (self._count,):
                return tensor
            if tensor.requires_grad or (piece := by_value.get(vars(tensor).get(parts.VALUE))) is None:  # type: ignore[arg-type]
                return tensor[to(torch.tensor(rows, device="cpu"), tensor.device)]
            return piece.clone() if is_recorded else piece

        twin: nn.Module = object.__new__(type(self._module))
        vars(twin).update(attachment.own_attributes(self._module) | {transformers.EXPERT_COUNT: len(rows)})
        for table in TABLES:
            vars(twin)[table] = {name: narrowed(tensor) for name, tensor in vars(twin)[table].items()}
        return type(twin).forward(twin, *routing)  # a wrapper of the user's has run already
