"""A simulated accelerator, `sim:N`, with CUDA's ordering rules and a virtual clock, and a race checker on it."""

from torchferry.sim._check import Report, check
from torchferry.sim._machine import configure, contexts, counters, enable, now, set_memory_limit, set_pinned_limit, work
from torchferry.sim._races import Access, Race, RaceError

__all__ = ["Access", "Race", "RaceError", "Report", "check", "configure", "contexts", "counters", "enable", "now"]
__all__ += ["set_memory_limit", "set_pinned_limit", "work"]
