"""Carries a plan out on a model, one step at a time, and remembers how to undo each."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from torchferry import _private_torch as private
from torchferry._arguments import key_tuple
from torchferry._offload import members, resident
from torchferry._offload.blocks import Matcher, is_callable
from torchferry._offload.calls import CallPlan, Forward, ModelState
from torchferry._offload.checkpoint import Tensors
from torchferry._offload.inventory import Inventory
from torchferry._offload.layout import Layout, Tier
from torchferry._offload.placeholder import OffloadedWeight
from torchferry._offload.plan import Plan, make_plan
from torchferry._offload.streamer import Running, Streamer


class Attachment:
    """What `offload` or `dispatch` has changed on one model, as a stack of steps that undo it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.running = Running()
        self._steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def undo(self) -> None:
        """Runs the steps in reverse. If one raises, the next call resumes with that step."""
        if self.running.active:
            raise RuntimeError("An offloaded model cannot be restored while it is running.")
        with torch.inference_mode(False), torch.no_grad():
            while self._steps:
                self._steps[-1]()
                self._steps.pop()

    def override(self, module: nn.Module, name: str, member: Any) -> None:
        attributes = vars(module)
        earlier = attributes.get(name)

        def remove() -> None:
            if attributes.get(name) is not member:
                return  # the user has replaced or wrapped it since
            del attributes[name]
            if earlier is not None:
                attributes[name] = earlier

        self.on_undo(remove)
        attributes[name] = member


def attachment_of(module: nn.Module) -> Attachment | None:
    table = private.parameter_table(module)
    return table.attachment if isinstance(table, members.ParameterTable) else None


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got a {type(model).__name__}.")


def require_detached(model: nn.Module) -> None:
    require_module(model)
    for name, module in model.named_modules():
        what = f"The module {name!r}" if name else "The model"
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{what} is TorchScript, whose weights cannot be offloaded.")
        if attachment_of(module) or any(
            isinstance(own, OffloadedWeight) for own in private.parameter_table(module).values()
        ):
            raise ValueError(f"{what} is offloaded or dispatched already. Call torchferry.restore on it first.")
        if getattr(module, "_hf_hook", None) is not None:
            raise ValueError(f"{what} has accelerate's hooks. Call accelerate.hooks.remove_hook_from_submodules first.")


def attach(model: nn.Module, layout: Layout, budget: int | None, checkpoint: Tensors | None, matches: Matcher) -> None:
    attachment = Attachment(model)
    with torch.inference_mode(False), torch.no_grad():
        inventory = Inventory(model, layout, checkpoint)
        plan = make_plan(model, inventory, layout, budget, matches)
        try:
            _carry_out(attachment, inventory, layout, plan)
        except BaseException:
            attachment.undo()
            raise


def _carry_out(attachment: Attachment, inventory: Inventory, layout: Layout, plan: Plan) -> None:
    model = attachment.model
    call_plans = _call_plans(model, inventory, layout, plan)
    devices = {entry.device for entry in inventory.weights + inventory.buffers}
    state = ModelState(
        running=attachment.running,
        streamer=None,
        skip_keys=key_tuple(getattr(model, "_skip_keys_device_placement", None)),
        spans_devices=len((devices | {call_plan.device for _, call_plan in call_plans}) - {None}) > 1,
        allows_backward=layout.is_mapped and all(entry.tier is Tier.DEVICE for entry in inventory.weights),
    )
    attachment.on_undo(partial(setattr, state, "attached", False))
    for module, call_plan in call_plans:
        _take_over(attachment, module, state, call_plan)
    attachment.on_undo(model.register_load_state_dict_pre_hook(members.check_load).remove)

    resident.place_buffers(model, inventory, attachment.on_undo)
    resident.untie_across_devices(inventory.weights, attachment.on_undo)
    resident.place_weights(inventory, plan.resident, attachment.on_undo)
    if plan.units:
        state.streamer = Streamer(layout.main_device, inventory, plan.units, attachment.running)
        attachment.on_undo(state.streamer.return_weights)
        state.streamer.take_weights()  # before the slots are allocated, since the weights may be filling the device
        state.streamer.scheduler.open(plan.slot_bytes)
        attachment.on_undo(partial(members.fill_later_parameters, model))


def _take_over(attachment: Attachment, module: nn.Module, state: ModelState, call_plan: CallPlan) -> None:
    original = private.parameter_table(module)
    table = members.ParameterTable(original, attachment)

    def put_back() -> None:
        original.clear()
        original.update(dict.items(table))
        vars(module)[private.PARAMETERS] = original

    attachment.on_undo(put_back)
    vars(module)[private.PARAMETERS] = table
    attachment.override(module, private.APPLY, partial(members.refuse_conversion, module))
    if original:
        save = getattr(module, private.SAVE_TO_STATE_DICT)
        attachment.override(module, private.SAVE_TO_STATE_DICT, partial(members.save_real_weights, save))
    if is_callable(module):
        attachment.override(module, "forward", Forward(module, state, call_plan))


def _call_plans(model: nn.Module, inventory: Inventory, layout: Layout, plan: Plan) -> list[tuple[nn.Module, CallPlan]]:
    """Plans the call of each module that holds tensors, or that the map puts on another device than its parent."""
    own: dict[int, list[torch.device]] = {}
    for entry in chain(inventory.weights, inventory.buffers):
        for site in entry.sites:
            own.setdefault(id(site.module), []).append(entry.device)

    call_plans = []
    for name, module in model.named_modules():
        devices = [device for inner in module.modules() for device in own.get(id(inner), ())]
        home = layout.find(name)
        if not devices and name and (home is None or home == layout.find(name.rpartition(".")[0])):
            continue
        # Inputs go where the module first needs them. A container that spans devices leaves that to its children.
        device: torch.device | None = None
        if devices and (id(module) in own or len(set(devices)) == 1 or not name):
            device = devices[0]
        elif home is not None or not name:
            device = home.device if home else layout.main_device
        is_whole_forward = not name or (id(module) not in plan.blocks and _holds_blocks(module, plan))
        call_plan = CallPlan(device, plan.blocks.get(id(module), []), is_whole_forward, layout.is_mapped and not name)
        call_plans.append((module, call_plan))
    return call_plans


def _holds_blocks(module: nn.Module, plan: Plan) -> bool:
    return any(plan.blocks.get(id(inner)) for inner in module.modules())
