"""The one way to replace an attribute of a module, a class or an instance, and to put it back."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

Function = Callable[..., Any]

_ABSENT = object()


class _Patch(NamedTuple):
    value: Any
    earlier: Any


def _namespace(owner: Any) -> Any:
    return owner if type(owner) is dict else vars(owner)


def _store(owner: Any, name: Any, value: Any) -> None:
    """An instance's own `__setattr__` is not called."""
    if not isinstance(owner, type):
        _namespace(owner).pop(name) if value is _ABSENT else _namespace(owner).update({name: value})
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class Patches:
    """Replacements that are undone together, also by leaving a `with` block. An owner may be a plain dict too.

    Any other owner is not kept alive. Each replacement is recorded before it is made, so `undo` is right after Ctrl-C
    at any line.
    """

    def __init__(self) -> None:
        self._by_owner: dict[int, tuple[Callable[[], Any], dict[Any, _Patch]]] = {}
        self._wrappers: list[list[Function]] = []

    def set(self, owner: Any, name: Any, value: Any) -> None:
        """Setting a name again replaces the earlier patch of it."""
        patch = _Patch(value, self._earlier(owner, name))
        if not self._patches_of(owner):
            self._by_owner[id(owner)] = (lambda: owner) if type(owner) is dict else weakref.ref(owner), {}
        self._by_owner[id(owner)][1][name] = patch
        _store(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Function) -> None:
        """Has calls of a module's function, or of a class's own method, go to `wrapper(original, ...)`."""
        member = self._earlier(owner, name)
        is_decorated = isinstance(member, staticmethod | classmethod)
        original = member.__func__ if is_decorated else member

        # A module that is imported meanwhile may keep `call` for good, so `undo` takes the wrapper out of it.
        active = [wrapper]
        self._wrappers.append(active)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            for current in active:
                return current(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.set(owner, name, type(member)(call) if is_decorated else call)

    def has(self, owner: Any, name: Any) -> bool:
        return name in self._patches_of(owner)

    def unpatched(self, owner: Any) -> dict[Any, Any]:
        """What the attributes of `owner` would be after `undo`."""
        attributes = {name: self._earlier(owner, name) for name in _namespace(owner)}
        return {name: value for name, value in attributes.items() if value is not _ABSENT}

    def undo(self) -> None:
        """What others have replaced or wrapped meanwhile stays as they left it."""
        for reference, patches in list(self._by_owner.values()):
            owner = reference()
            for name, patch in patches.items() if owner is not None else ():
                if _namespace(owner).get(name, _ABSENT) is patch.value:
                    _store(owner, name, patch.earlier)
        self._by_owner.clear()
        for active in self._wrappers:
            active.clear()
        self._wrappers.clear()

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()  # the owners in another process are other objects

    def _patches_of(self, owner: Any) -> dict[Any, _Patch]:
        reference, patches = self._by_owner.get(id(owner), (None, {}))
        return patches if reference is not None and reference() is owner else {}

    def _earlier(self, owner: Any, name: Any) -> Any:
        current, patch = _namespace(owner).get(name, _ABSENT), self._patches_of(owner).get(name)
        return patch.earlier if patch is not None and current is patch.value else current


def on_this_thread(wrapper: Function) -> Function:
    """For `Patches.wrap`: the calls of any other thread go to the original."""
    thread = threading.get_ident()

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    return call


def namespaces() -> Iterator[dict[str, Any]]:
    """The globals of every other package's modules, read without triggering a lazy module's imports."""
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "torchferry":
            yield object.__getattribute__(module, "__dict__")
