"""Has a model load a state dict while neither holds any values, to learn what each of its tensors would become."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.modules import buffer_table, child_table, is_persistent, parameter_table
from torchferry._adapters.torch.state_dicts import has_extra_state, is_extra_state, load_state
from torchferry._adapters.torch.tensors import IS_PARAMETER, tree_leaves, tree_map_only
from torchferry._offload.checkpoint.deferred import DeferredTensor, defer, is_dense
from torchferry._offload.checkpoint.recipe import Recipe, Storage, copy_of

_ABSENT = object()
Table = dict[str, Any]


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


@dataclass(eq=False)
class Target:
    """One name of a parameter or a saved buffer."""

    name: str
    module: nn.Module
    attribute: str
    tensor: torch.Tensor
    is_buffer: bool
    recipe: Recipe | None = None  # if loading fills it
    is_replaced: bool = False  # by a tensor of another shape or dtype, which has its values already
    fills: list[Recipe] = field(default_factory=list)  # that loading has copied into the tensor, under any name

    @property
    def table(self) -> dict[str, Any]:
        return (buffer_table if self.is_buffer else parameter_table)(self.module)


class _Twin(NamedTuple):
    tensor: DeferredTensor
    original: torch.Tensor
    first_memory: Storage
    fills: list[Recipe]


def _tables_of(module: nn.Module) -> tuple[Table, ...]:
    return vars(module), parameter_table(module), buffer_table(module), child_table(module)


def _with_values(value: Any) -> Any:
    def read(tensor: DeferredTensor) -> torch.Tensor:
        values = tensor.recipe.evaluate()
        return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values

    has_any = any(isinstance(one, DeferredTensor) for one in tree_leaves(value))
    return tree_map_only(DeferredTensor, read, value) if has_any else value


def _deferred_twin(target: Target) -> DeferredTensor:
    tensor = target.tensor
    like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if tensor.is_meta:
        twin = defer(Recipe(like, Storage(partial(torch.zeros_like, like, device="cpu"), frozenset())))
    else:
        twin = defer(copy_of(partial(torch.Tensor.detach, tensor.detach()), like))
    vars(twin).update(vars(tensor) | ({} if target.is_buffer else {IS_PARAMETER: True}))
    if tensor.requires_grad:
        twin.requires_grad_()
    return twin


def _write_back(table: Table, name: str, tensor: torch.Tensor, values: torch.Tensor) -> None:
    """By now the table may hold another object, since offload gives each buffer one of its own."""
    for one in (tensor, table.get(name)):
        if isinstance(one, torch.Tensor) and one.shape == values.shape:
            one.data.copy_(values)


def _restore_order(table: Table, names: list[str]) -> None:
    for name in filter(table.__contains__, names):
        table[name] = table.pop(name)


class Trial:
    """Afterwards the model has its own tensors again. All else that loading did stays until `undo`."""

    def __init__(self, model: nn.Module) -> None:
        saved = [
            Target(name, module, attribute, tensor, is_buffer)
            for is_buffer, table_of in ((False, parameter_table), (True, buffer_table))
            for name, module, attribute, tensor in named_tensors(model, table_of)
            if not is_buffer or is_persistent(module, attribute)
        ]
        # A sparse or quantized buffer cannot be deferred, and is loaded as it is.
        self._loaded_at_once = [one for one in saved if one.is_buffer and not is_dense(one.tensor)]
        self.targets = [one for one in saved if not one.is_buffer or is_dense(one.tensor)]
        self.missing_sparse_buffers: list[Target] = []
        self.unexpected: list[str] = []
        self.error: Exception | None = None
        self._model = model
        self.undo_steps: list[Callable[[], object]] = []

    def run(self, state: dict[str, Any], versions: dict[str, Any] | None) -> None:
        modules = list(self._model.modules())
        tables = [table for module in modules for table in _tables_of(module)]
        before = list(map(dict, tables))
        twins: dict[int, _Twin] = {}  # by the id of a tensor, so that tied ones share it
        missing: set[str] = set()
        unsaved = self._copy_unsaved(tables)
        for module in filter(has_extra_state, modules):
            with contextlib.suppress(Exception):  # it may have none until it is loaded
                self.undo_steps.append(partial(module.set_extra_state, copy.deepcopy(module.get_extra_state())))
        try:
            for target in self._loaded_at_once:
                target.table[target.attribute] = target.tensor.clone()
            for target in self.targets:
                if id(target.tensor) not in twins:
                    twin = _deferred_twin(target)
                    twins[id(target.tensor)] = _Twin(twin, target.tensor, twin.recipe.memory, twin.note_fills())
                target.table[target.attribute], *_, target.fills = twins[id(target.tensor)]
            given = {key: _with_values(one) if is_extra_state(key) else one for key, one in state.items()}
            result = load_state(self._model, given, versions)  # an override may return nothing
            self.unexpected = list(getattr(result, "unexpected_keys", ()))
            missing.update(getattr(result, "missing_keys", ()))
        except Exception as error:
            self.error = error
        finally:
            self._put_back(twins, missing)
            self.missing_sparse_buffers = [one for one in self._loaded_at_once if one.name in missing]
            for table, name, tensor, values in unsaved:
                if not torch.equal(tensor, values):
                    self.undo_steps.append(partial(_write_back, table, name, tensor, values))
            for table, earlier in zip(tables, before, strict=True):
                self._note_changes(table, earlier)
            originals = {id(twin.tensor): twin.original for twin in twins.values()}
            for module in set(self._model.modules()).difference(modules):  # that a hook has added
                for table in reversed(_tables_of(module)):  # the first holds the others, which must stay the same dicts
                    for name, one in table.items():
                        table[name] = originals[id(one)] if id(one) in originals else _with_values(one)

    def _copy_unsaved(self, tables: list[Table]) -> list[tuple[Table, str, torch.Tensor, torch.Tensor]]:
        """Each tensor that no state dict holds, with its place and its present values. A load hook may write to it."""
        seen = {id(target.tensor) for target in self.targets}
        unsaved = []
        for table in tables:
            for name, one in table.items():
                if type(one) is torch.Tensor and id(one) not in seen and not one.is_meta and _C.is_plain_data(one):
                    seen.add(id(one))
                    unsaved.append((table, name, one, one.clone()))
        return unsaved

    def _put_back(self, twins: dict[int, _Twin], missing: set[str]) -> None:
        results = [target.table.get(target.attribute) for target in self.targets]
        for target, result in zip(self.targets, results, strict=True):
            if result is target.tensor:
                continue
            if result is None or (result.shape, result.dtype) != (target.tensor.shape, target.tensor.dtype):
                target.is_replaced = True
                continue
            target.table[target.attribute] = target.tensor
            if not isinstance(result, DeferredTensor):
                target.recipe = copy_of(result.detach, result)
            elif (recipe := result.recipe).memory is not twins[id(target.tensor)].first_memory:
                # A hook that changes a parameter which has no values does not give it any.
                is_empty = target.tensor.is_meta and target.name in missing and not recipe.memory.keys
                target.recipe = None if is_empty else recipe

    def _note_changes(self, table: dict[str, Any], earlier: dict[str, Any]) -> None:
        for name in [
            name for name in table.keys() | earlier.keys() if table.get(name, _ABSENT) is not earlier.get(name, _ABSENT)
        ]:
            undo = (
                partial(table.__setitem__, name, earlier[name]) if name in earlier else partial(table.pop, name, None)
            )
            self.undo_steps.append(undo)
            if name in table:
                table[name] = _with_values(table[name])
        if not earlier.keys() <= table.keys():  # the order of a module's children counts
            self.undo_steps.append(partial(_restore_order, table, list(earlier)))

    def undo(self) -> None:
        for step in self.undo_steps:
            step()
