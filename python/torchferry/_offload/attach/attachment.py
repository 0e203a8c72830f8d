"""The record of what has been changed on a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters import torch_ as private
from torchferry._offload.plan.inventory import Entry


class Attachment:
    """What `offload` or `dispatch` has changed on one model, with a stack of steps that undo it."""

    def __init__(
        self, model: nn.Module, streamer: _C.WeightStreamer, device: torch.device, entries: list[Entry]
    ) -> None:
        self.model = model
        self.streamer = streamer
        self.device = device  # of the streamed weights
        self.devices = {entry.device for entry in entries} or {device}
        self.is_complete = False  # until then, undoing it leaves none of a checkpoint's values in the model
        self.exceeds_host_memory = False  # so the weights on disk cannot all be read at once
        # The ids of parameters and buffers that are alive.
        self.placed: set[int] = set()
        self.with_parts: set[int] = set()
        self.streamed: set[int] = set()  # at least in part
        # By a module's id and a name: our member, and the earlier one.
        self._overrides: dict[int, dict[str, tuple[Any, Any]]] = {}
        self._steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def undo(self) -> None:
        """Runs the steps in reverse. If one raises, the next call resumes with that step."""
        if self.streamer.is_running():
            raise RuntimeError("An offloaded model cannot be restored while it is running.")
        with torch.inference_mode(False), torch.no_grad():
            while self._steps:
                self._steps[-1]()
                self._steps.pop()

    def override(self, module: nn.Module, name: str, member: Any) -> None:
        if id(module) not in self._overrides:
            self.on_undo(lambda: setattr(module, "__dict__", self.own_attributes(module)))
        self._overrides.setdefault(id(module), {})[name] = member, vars(module).get(name)
        vars(module)[name] = member

    def own_attributes(self, module: nn.Module) -> dict[str, Any]:
        """The module's attributes without the overrides, apart from those that the user has replaced or wrapped."""
        attributes = dict(vars(module))
        for name, (member, earlier) in self._overrides.get(id(module), {}).items():
            if attributes.get(name) is not member:
                continue
            if earlier is None:
                del attributes[name]
            else:
                attributes[name] = dict(dict.items(attributes[name])) if name in private.TABLES else earlier
        return attributes
