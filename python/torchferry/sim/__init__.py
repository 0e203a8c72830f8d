"""A simulated accelerator, `sim:N`, with CUDA's ordering rules and a virtual clock."""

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

__all__ = ["configure", "contexts", "counters", "enable", "now", "set_memory_limit", "set_pinned_limit", "work"]
