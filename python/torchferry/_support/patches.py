"""Replaces functions of transformers and diffusers for the length of one call, and for the calling thread alone."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

_patching = threading.RLock()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside the `with`, this thread's calls of `owner.name(...)` go to `replacement(original, ...)`."""
    with _patching:
        member = inspect.getattr_static(owner, name)
        # A module that is imported meanwhile may keep `call` for good, so this is emptied at the end.
        by_thread = {threading.get_ident(): replacement}
        is_method = isinstance(member, staticmethod | classmethod)
        original = member.__func__ if is_method else member

        def call(*args: Any, **kwargs: Any) -> Any:
            if (active := by_thread.get(threading.get_ident())) is None:
                return original(*args, **kwargs)
            return active(original, *args, **kwargs)

        try:
            setattr(owner, name, type(member)(call) if is_method else call)
            yield
        finally:
            by_thread.clear()
            setattr(owner, name, member)
