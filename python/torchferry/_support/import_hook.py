"""Calls a function just after one of some modules has been imported."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _NotifyingLoader:
    def __init__(self, loader: Any, notify: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._notify = notify

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class ImportHook:
    """While it is attached, `notify(module)` runs after a module's body and before any other module has seen it."""

    def __init__(self, modules: Collection[str], notify: Callable[[ModuleType], None]) -> None:
        self._modules = modules
        self._notify = notify

    def attach(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def attach_and_catch_up(self) -> None:
        """Also notifies of the modules that have been imported already."""
        self.attach()
        for name in self._modules:
            if (module := sys.modules.get(name)) is not None:
                self._notify(module)

    def detach(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._modules or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _NotifyingLoader(spec.loader, self._notify)  # type: ignore[assignment]
                return spec
        return None
