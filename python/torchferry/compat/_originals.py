"""The libraries' own functions, which torch.compile traces in a drop-in's place: it cannot trace the engine."""

import sys
from collections.abc import Callable
from typing import Any

replaced: dict[tuple[str, str], Callable[..., Any]] = {}
"""What `install` has taken out, by module and name."""


def original(name: str, *modules: str) -> Callable[..., Any] | None:
    """Returns the library's own function `name` from the first of `modules` that is imported, or None."""
    for module in modules:
        if (module, name) in replaced:
            return replaced[module, name]
        if module in sys.modules:
            function: Callable[..., Any] = getattr(sys.modules[module], name)
            return function
    return None
