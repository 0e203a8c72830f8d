"""Sizes in bytes, as users write them."""

import math
import numbers
import re
import sys
from collections.abc import Callable
from fractions import Fraction

Budget = int | float | str | None

_SIZE = re.compile(r"\s*(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b|b?)\s*", re.IGNORECASE)
_SHARE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*%\s*")


def check_budget(budget: Budget, name: str = "budget") -> None:
    parse_budget(budget, lambda: 0, name)


def parse_budget(budget: Budget, free_bytes: Callable[[], int], name: str = "budget") -> int | None:
    """A share, such as "80%", is one of `free_bytes()`."""
    if budget is None:
        return None
    size: float | Fraction
    if isinstance(budget, str) and (share := _SHARE.fullmatch(budget)):
        if Fraction(share[1]) > 100:
            raise ValueError(f"{name} can be at most 100% of the free memory, but is {budget!r}.")
        return int(Fraction(share[1]) * free_bytes() / 100)
    if isinstance(budget, str):
        match = _SIZE.fullmatch(budget)
        if not match:
            raise ValueError(f"{name} must be a size such as '6GiB', '1.5GB' or '80%', but is {budget!r}.")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = Fraction(number.replace("_", "")) * (1024 if binary else 1000) ** power
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        size = budget
    else:
        raise TypeError(f"{name} must be a number of bytes or text such as '6GiB', but is {budget!r}.")
    if size < 0 or 0 < size < 1 or math.isnan(size):
        raise ValueError(f"{name} must be a number of bytes, but is {budget!r}.")
    return int(min(size, sys.maxsize))
