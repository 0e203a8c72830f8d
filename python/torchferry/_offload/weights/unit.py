"""The real tensors that the modules of a block find in their tables while its weights are lent."""

import threading
from typing import Any, NamedTuple

import torch

from torchferry import _C
from torchferry._offload.weights import parts


class Scope(threading.local):
    """Something that a thread is inside of. Compiled code reads it too, and is guarded on it."""

    def __init__(self) -> None:
        # None while it is closed. Older releases of dynamo would take a default in the class for every thread's value.
        self.tensors: Any = None


class Member(NamedTuple):
    tensor: torch.Tensor  # that a module holds, or a part of one
    weight: int | None  # its number in the streamer, unless it has no streamed values of its own
    cls: type[torch.Tensor]  # that it had before it was offloaded
    value: object = None  # that it has while it stands for that weight


class Unit:
    """Streamed weights that are lent together. While its scope is open, that holds a real tensor for each member."""

    def __init__(self, streamer: _C.WeightStreamer, number: int, device: torch.device, access: _C.Access) -> None:
        self.streamer = streamer
        self.number = number
        self.device = device
        self.access = access
        self.scope = Scope()
        self.members: list[Member] = []
        self.with_parts: list[int] = []  # the positions of the members that have streamed parts

    def add(self, member: Member) -> int:
        self.members.append(member)
        return len(self.members) - 1

    def release(self, tensor: torch.Tensor) -> None:
        """For a placeholder that has been given other values than its weight's."""
        self.members = [Member(tensor, None, one.cls) if one.tensor is tensor else one for one in self.members]


Positions = dict[int, tuple[Scope, int]]
"""By the id of a tensor: where its real form is while it is lent."""


def open_scopes(units: list[Unit], positions: Positions) -> None:
    """The units are lent to this thread. Call it under `_C.closing_scopes`."""
    for unit in units:
        unit.scope.tensors = unit.streamer.lent_forms(unit.members, parts.VALUE)

    def lent_form(part: torch.Tensor) -> Any:
        scope, position = positions.get(id(part), (None, 0))
        return part if scope is None or scope.tensors is None else scope.tensors[position]

    for unit in units:
        for position in unit.with_parts:
            unit.scope.tensors[position] = parts.map_parts(unit.members[position].tensor, lent_form, unit.device)
