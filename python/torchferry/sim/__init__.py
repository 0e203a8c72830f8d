"""A simulated accelerator, `sim:N`, with CUDA's ordering rules and a virtual clock, and a race checker on it."""

from torchferry.sim._check import check
from torchferry.sim._machine import (
    configure,
    contexts,
    counters,
    enable,
    now,
    set_memory_limit,
    set_pinned_limit,
    work,
)
from torchferry.sim._races import RaceError

__all__ = [
    "RaceError",
    "check",
    "configure",
    "contexts",
    "counters",
    "enable",
    "now",
    "set_memory_limit",
    "set_pinned_limit",
    "work",
]
