"""Sets up `--cuda` or `profile` in each Python process that has this folder on its path, such as a program's children.

The stand-in runtime must be loaded before torch, and importing torchferry imports torch. So this file stands alone, and
does its work when the process imports torch. A process that never does is unaffected.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

Execute = Callable[[ModuleType], None]


def _load_torch(torch: ModuleType, execute: Execute) -> None:
    import ctypes
    import json

    def settings_in(variable: str) -> Any:
        settings = json.loads(os.environ.get(variable, "{}"))
        return settings if settings.pop("torch", None) == folder else None  # Another environment's may not fit.

    folder = os.path.realpath(torch.__path__[0])
    cuda, profile = settings_in("TORCHFERRY_CUDA"), settings_in("TORCHFERRY_PROFILE")
    if cuda:
        ctypes.CDLL(os.path.join(folder, "lib", "libc10.so"))
        ctypes.CDLL(cuda["runtime"], ctypes.RTLD_GLOBAL).ferry_start_cuda(cuda["devices"])
        _LOADERS.update({"triton.runtime.jit": _load_triton_jit, "triton.runtime.driver": _load_triton_driver})
    execute(torch)
    if cuda or profile:
        importlib.import_module("torchferry._support.binary")  # It has not run yet if torchferry is importing torch.
    if cuda:
        importlib.import_module("torchferry.sim._cuda").finish_setup()
    if profile:
        importlib.import_module("torchferry._tools.profile.command").profile_child(**profile)


def _refuse(what: str, remedy: str) -> NoReturn:
    raise NotImplementedError(f"{what} cannot run under --cuda, because Triton compiles code for a GPU. {remedy}")


def _load_triton_jit(jit: Any, execute: Execute) -> None:
    def launch(kernel: Any, _grid: object) -> NoReturn:
        while not hasattr(kernel, "__name__"):  # The autotuner wraps the kernel.
            kernel = kernel.fn
        _refuse(f"The Triton kernel {kernel.__name__}", "Use the library's plain PyTorch path.")

    execute(jit)
    jit.KernelInterface.__getitem__ = launch


def _load_triton_driver(driver: Any, execute: Execute) -> None:
    execute(driver)
    driver._create_driver = lambda: _refuse("Triton", "If torch.compile asked for it, set TORCH_COMPILE_DISABLE=1.")


_LOADERS: dict[str, Callable[[Any, Execute], None]] = {"torch": _load_torch}


class _Finder:
    """Wraps the loading of the modules above."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _LOADERS:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _LOADERS[name](module, execute)
        return spec


def _run_hidden_sitecustomize() -> None:
    """Runs the environment's own file of this name, if it has one."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_run_hidden_sitecustomize()
