"""The one way to extend the walk: a rule for a class. Note [Rules] in `walk/classes.h` says how the walk applies it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from torchferry._C import Handling

Build = Callable[[list[Any]], Any]


class Opened(NamedTuple):
    """An object that has been taken apart."""

    children: list[Any] | dict[Any, Any]
    build: Build  # makes the result from the moved children
    is_stale: bool = False  # it is rebuilt even if no child moves
    constants: Any = None  # what else `build` takes from the object, in which an `out` must agree with it
    kept: dict[str, Any] | None = None  # values that stay, but that a snapshot copies; `build` gets them last


Answer = Opened | Literal[Handling.OWN_TO] | None
"""None leaves the object to the walk."""

Opener = Callable[[Any, torch.device | None, bool], Answer]
"""Gets the object, the target or None if it stays, and whether the object may be refilled once the move has started."""


class Rule(NamedTuple):
    handling: Handling
    opener: Opener | None = None  # for OPEN and OPEN_BY_USER; for OPAQUE it serves snapshots alone


RuleFor = Callable[[type, bool], Rule | None]
"""Gets a class, and whether the walk would take its instances for leaves. None leaves the class to the walk."""

OPAQUE, OWN_TO = Rule(Handling.OPAQUE), Rule(Handling.OWN_TO)
CONTAINER, ATTRIBUTES = Rule(Handling.CONTAINER), Rule(Handling.ATTRIBUTES)
