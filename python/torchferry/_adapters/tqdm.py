"""tqdm's progress bars. Only public names are used."""

from typing import Any

from torchferry._support.library import derives_from


def iterable_in(source: Any) -> Any:
    """What `source` iterates over if it is a progress bar, and otherwise None."""
    return source.iterable if derives_from(type(source), "tqdm.std", "tqdm") else None
