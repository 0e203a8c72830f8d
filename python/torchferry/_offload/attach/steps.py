"""Carries a plan out on a model, in steps that its attachment can undo."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters import accelerate, bitsandbytes, diffusers, transformers
from torchferry._adapters.cpython import warn_caller
from torchferry._adapters.torch.modules import APPLY, SAVE_TO_STATE_DICT, TABLES, parameter_table
from torchferry._offload.attach import placement
from torchferry._offload.attach.attachment import Attachment
from torchferry._offload.attach.calls import Call, ModelState
from torchferry._offload.attach.casts import convert
from torchferry._offload.attach.state import check_load, copy_submodule, save_pretrained, save_real_weights
from torchferry._offload.attach.summary import describe
from torchferry._offload.attach.tables import TensorTable
from torchferry._offload.checkpoint import Stored
from torchferry._offload.plan.blocks import BlockClasses, block_matcher, is_callable, roots_of
from torchferry._offload.plan.budgets import host_bytes, resolve_budgets, role_of
from torchferry._offload.plan.calls import plan_calls
from torchferry._offload.plan.device_map import DeviceMap
from torchferry._offload.plan.inventory import Carried, Entry, list_entries
from torchferry._offload.plan.planner import Plan, make_plan
from torchferry._offload.plan.spread import spread
from torchferry._offload.weights import parts
from torchferry._offload.weights.placeholder import CPU, OffloadedWeight
from torchferry._offload.weights.unit import Member, Unit
from torchferry._offload.weights.weight import StreamedWeight
from torchferry._support.memory import total_memory
from torchferry._support.sizes import Budget, check_budget
from torchferry._transfer.exit import register_exit_handler


@dataclass
class Options:
    """The user's arguments, checked. A share of the free memory is worked out when the model is attached."""

    device_map: DeviceMap
    budget: Budget
    host_budget: Budget
    stored: Mapping[int, Stored]  # by the id of a tensor
    blocks: BlockClasses
    train: bool
    keeps_stored_values: bool = False  # `restore` leaves the checkpoint's values in the model

    def __post_init__(self) -> None:
        if not isinstance(self.train, bool):
            raise TypeError(f"train must be True or False, but is {self.train!r}.")
        check_budget(self.budget)
        check_budget(self.host_budget, "host_budget")
        if isinstance(self.blocks, Iterator):
            self.blocks = list(self.blocks)


def attachment_of(module: nn.Module) -> Attachment | None:
    table = parameter_table(module)
    return table.attachment if isinstance(table, TensorTable) else None


def require_detached(model: nn.Module) -> None:
    for name, module in model.named_modules():
        what = f"The module {name!r}" if name else "The model"
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{what} is TorchScript, whose weights cannot be offloaded.")
        if attachment_of(module) or any(isinstance(own, OffloadedWeight) for own in module.parameters(recurse=False)):
            raise ValueError(f"{what} is offloaded or dispatched already. Call torchferry.restore on it first.")
        if accelerate.has_hooks(module):
            raise ValueError(f"{what} has accelerate's hooks. Call accelerate.hooks.remove_hook_from_submodules first.")


def attach(model: nn.Module, options: Options, carried: dict[int, Carried] | None = None) -> Attachment:
    """`carried` has values that take the place of the checkpoint's, by id. It is emptied."""
    matches = block_matcher(model, options.blocks)
    if not options.train:
        _warn_of_freezing(model)
    device = options.device_map.main_device
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as after_error:
        placement.let_subclasses_prepare(model, device)
        rewind = after_error.callback(partial(bitsandbytes.rewind, model, is_offloaded=False))
        bitsandbytes.rewind(model, is_offloaded=True)
        device_map = spread(model, options.device_map, options.budget)
        entries = list_entries(model, device_map, options.stored, options.train)
        for entry in entries:
            entry.carried = (carried or {}).get(id(entry.tensor)) if entry.stored is not None else None
        if carried:
            carried.clear()
        on_host = host_bytes(options.host_budget)
        own = [entry for entry in entries if entry.device == device]
        budgets = resolve_budgets(device_map, options.budget, on_host, options.train)
        plan = make_plan(model, own, [role_of(entry, device_map) for entry in own], budgets, matches)
        attachment = Attachment(model, _make_streamer(plan, device, on_host), device, entries)
        attachment.options = options
        attachment.on_undo(rewind)
        after_error.callback(attachment.undo)
        _take_over_modules(attachment, plan, device_map)
        _place_tensors(attachment, entries, plan, options)
        after_error.pop_all()
    attachment.is_complete = True
    return attachment


def _warn_of_freezing(model: nn.Module) -> None:
    for root in roots_of(model).values():
        trainable = [name for name, parameter in root.named_parameters() if parameter.requires_grad]
        plain = [one for one in root.parameters() if type(one) is nn.Parameter and one.is_floating_point()]
        # A quantized weight never requires grad, so beside it only the mode shows that the user means to train.
        chosen = root.parameters() if root.training else plain
        if trainable and not all(parameter.requires_grad for parameter in chosen):
            warn_caller(
                f"The model has frozen and trainable parameters, such as {trainable[0]!r}, and all will be frozen. "
                "Pass train=True to train them, or call requires_grad_(False) on the model first."
            )


def _make_streamer(plan: Plan, device: torch.device, host_budget: int | None) -> _C.WeightStreamer:
    def spec_of(entry: Entry) -> tuple[str, torch.Tensor, list[_C.FileRange], torch.dtype]:
        if entry.stored is None or not entry.like.is_contiguous():
            return entry.name, entry.like.detach(), [], entry.like.dtype
        return entry.name, entry.like.detach(), entry.stored.ranges, entry.stored.dtype_in_file

    register_exit_handler("offload")
    units = [(list(map(spec_of, unit)), planned) for unit, planned in zip(plan.units, plan.spent.units, strict=True)]
    # The reader holds nothing that leads back to the model, because the garbage collector cannot see into C++.
    stored: list[Any] = [entry.stored for unit in plan.units for entry in unit]
    slab_bytes = _C.LARGEST_SLAB
    if host_budget is not None:  # the last slab is rounded up, which must not take much beyond the budget
        slab_bytes = min(slab_bytes, 1 << max(20, (host_budget // 32).bit_length()))
    return _C.WeightStreamer(device, units, lambda index: stored[index].read(), plan.spent.spare_host_bytes, slab_bytes)


def _take_over_modules(attachment: Attachment, plan: Plan, device_map: DeviceMap) -> None:
    model = attachment.model
    roots = roots_of(model).values()
    state = ModelState(attachment, _skip_keys(model))
    for number, planned in enumerate(plan.spent.units):
        attachment.units.append(Unit(attachment.streamer, number, attachment.device, planned.access))
        attachment.weights_of.append([])
    attachment.on_undo(attachment.patches.undo)
    call_plans = plan_calls(model, attachment.entries, device_map, plan)
    has_disk = any(unit.on_disk for unit in plan.spent.units)
    for module, _ in call_plans:
        override = partial(attachment.patches.set, module)
        for name in TABLES:
            table = TensorTable(vars(module)[name], attachment)
            attachment.on_undo(table.update_original)
            override(name, table)
        override(APPLY, partial(convert, attachment, module))
        if any(vars(module)[name] for name in TABLES):
            override(SAVE_TO_STATE_DICT, partial(save_real_weights, attachment, module))
        if has_disk and transformers.is_model(module) and transformers.can_save_shard_by_shard():
            override("save_pretrained", partial(save_pretrained, attachment, module))
        if module in roots:
            override("extra_repr", partial(describe, attachment, module))
            attachment.on_undo(module.register_load_state_dict_pre_hook(partial(check_load, attachment)).remove)
        else:
            override("__deepcopy__", partial(copy_submodule, attachment, module))
    for module, call_plan in call_plans:
        if is_callable(module):
            Call(module, state, call_plan).attach()


def _skip_keys(model: nn.Module) -> tuple[Hashable, ...]:
    """The keys that transformers' and diffusers' models name, for arguments that must stay the same objects."""
    named = (library.skip_keys(module) for module in model.modules() for library in (transformers, diffusers))
    return tuple({key: None for keys in named for key in keys})


def _place_tensors(attachment: Attachment, entries: list[Entry], plan: Plan, options: Options) -> None:
    streamer, on_undo = attachment.streamer, attachment.on_undo
    origin = next((entry.tensor.device for entry in entries if not entry.tensor.is_meta), CPU)
    placement.give_own_objects(attachment)
    placements = {
        entry: placement.Placement(entry, attachment, options.keeps_stored_values, options.train) for entry in entries
    }
    streamed = {entry for unit in plan.units for entry in unit}
    for entry in entries:
        if entry.moves_whole:
            placement.place_whole(entry, on_undo)
        elif entry not in streamed:
            on_undo(placements[entry].undo)
            placements[entry].make_resident()

    # The units return in order, and each frees its slabs, so that the host never holds the weights twice.
    for number, unit in reversed(list(enumerate(plan.units))):
        on_undo(partial(streamer.discard_before, number + 1))
        for entry in unit:
            on_undo(placements[entry].undo)
    on_undo(streamer.close)
    are_on_disk = [unit.on_disk for unit in plan.spent.units]
    numbered = ((number, entry) for number, unit in enumerate(plan.units) for entry in unit)
    for index, (number, entry) in enumerate(numbered):
        lent_with = attachment.units[number]
        weight = StreamedWeight(entry.name, entry.like, lent_with, index, type(entry.tensor), options.train)
        attachment.weights.append(weight)
        attachment.weights_of[number].append(weight)
        is_fresh = entry.carried is None or entry.carried.is_unchanged
        placements[entry].make_streamed(weight, are_on_disk[number])
        weight.revision_in_checkpoint = streamer.revision(index) if is_fresh else None
        for placeholder in weight.placeholders:
            position = lent_with.add(Member(placeholder, index, weight.cls, vars(placeholder)[parts.VALUE]))
            attachment.positions[id(placeholder)] = lent_with.scope, position
    resident = (entry for entry in entries if entry.device == attachment.device and entry not in streamed)
    # Only now, since the weights may have been filling the device.
    attachment.device_bytes = streamer.open(plan.spent.slots) + sum(entry.nbytes for entry in resident)
    on_disk = sum(entry.nbytes for unit in compress(plan.units, are_on_disk) for entry in unit)
    attachment.exceeds_host_memory = on_disk > 0 and on_disk > total_memory() // 2

    for entry in entries:
        for tensor in (site.tensor for site in entry.sites if site.owner is site.module):
            attachment.placed.add(id(tensor))
            inner = [] if entry.moves_whole else parts.inner_tensors(tensor)
            if inner:
                attachment.with_parts.add(id(tensor))
            if any(isinstance(part, OffloadedWeight) for part in (tensor, *inner)):
                attachment.streamed.add(id(tensor))
            if inner:
                _lend_with_parts(attachment, tensor, inner)
    for module in attachment.model.modules():
        for table in (vars(module)[name] for name in TABLES):
            if isinstance(table, TensorTable):
                table.find_positions()
    on_undo(partial(placement.keep_ties, attachment))
    on_undo(partial(placement.return_later_tensors, attachment, entries, origin))


def _lend_with_parts(attachment: Attachment, tensor: torch.Tensor, inner: list[torch.Tensor]) -> None:
    """Has the unit of the tensor's first streamed part put the real parts together."""
    weights = (part._ferry_value.base for part in (tensor, *inner) if isinstance(part, OffloadedWeight))
    if isinstance(weight := next(weights, None), StreamedWeight):
        if id(tensor) not in attachment.positions:
            attachment.positions[id(tensor)] = weight.unit.scope, weight.unit.add(Member(tensor, None, type(tensor)))
        weight.unit.with_parts.append(attachment.positions[id(tensor)][1])
