"""The record of what has been changed on a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.modules import TABLES
from torchferry._offload.plan.inventory import Entry
from torchferry._offload.weights.unit import Positions, Unit
from torchferry._offload.weights.weight import StreamedWeight
from torchferry._support.patches import Patches

TiedValues = dict[object, torch.Tensor]


class Attachment:
    """What `offload` or `dispatch` has changed on one model, with a stack of steps that undo it."""

    def __init__(
        self, model: nn.Module, streamer: _C.WeightStreamer, device: torch.device, entries: list[Entry]
    ) -> None:
        self.model = model
        self.streamer = streamer
        self.entries = entries
        self.options: Any = None  # that it was made with
        self.device = device  # of the streamed weights
        self.devices = {entry.device for entry in entries} or {device}
        self.is_complete = False  # until then, undoing it leaves none of a checkpoint's values in the model
        self.exceeds_host_memory = False  # so `state_dict` does not read the weights on disk
        # The ids of parameters and buffers that are alive.
        self.placed: set[int] = set()
        self.with_parts: set[int] = set()
        self.streamed: set[int] = set()  # at least in part
        self.units: list[Unit] = []
        self.weights: list[StreamedWeight] = []
        self.weights_of: list[list[StreamedWeight]] = []  # for each unit
        self.device_bytes = 0  # that the resident weights, the slots and the caches take
        self.to_be_read_again: set[int] | None = None  # the ids of tensors whose values the next plan has already
        self.tied_values: TiedValues = {}  # while it is undone
        self.positions: Positions = {}
        self.patches = Patches()  # of the modules' members
        self.after_restore: list[Callable[[], object]] = []  # a new plan takes these steps over
        self.saving_threads: set[int] = set()  # for which `state_dict` puts the weights on disk on meta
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

    def own_attributes(self, module: nn.Module) -> dict[str, Any]:
        """The attributes that the module would have without the patches."""
        return self.patches.unpatched(module) | {name: dict(dict.items(vars(module)[name])) for name in TABLES}
