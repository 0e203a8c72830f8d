"""Runs the user's program inside one of the commands."""

import argparse
import builtins
import importlib.machinery
import importlib.util
import multiprocessing
import runpy
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path

import torchferry
from torchferry._adapters.cpython import join_threads

INTERRUPTED = 130


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("script", help="a file, or with -m the name of a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def require_program(options: argparse.Namespace) -> None:
    if options.is_module and not importlib.util.find_spec(options.script.partition(".")[0] or "-"):
        options.parser.error(f"there is no module {options.script}")
    if not options.is_module and not Path(options.script).is_file():
        options.parser.error(f"there is no file {options.script}")


def _run_script(script: str) -> None:
    """`runpy` would take its `__main__` away on return, although threads and exit handlers may still need it."""
    path = Path(script).absolute()
    sys.path[0] = str(path.resolve().parent)
    # The classes in what a spawned child sends back are looked up under the second name.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(compile(path.read_bytes(), script, "exec", dont_inherit=True), vars(main))  # reports name it as typed


def run_program(options: argparse.Namespace, on_failure: Callable[[Exception], object] = lambda _: None) -> int:
    """Runs it as `python script arguments` or `python -m module arguments` would, and returns its exit status."""
    sys.argv = [options.script, *options.arguments]
    # Without this marker pytest warns that a plugin's package is imported already, and a project may forbid warnings.
    torchferry.__doc__ = f"{torchferry.__doc__}\n\nPYTEST_DONT_REWRITE"
    try:
        if options.is_module:
            runpy.run_module(options.script, run_name="__main__", alter_sys=True)
        elif options.script.endswith((".pyc", ".pyz", ".zip")):
            runpy.run_path(options.script, run_name="__main__")
        else:
            _run_script(options.script)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return int(stop.code or 0)
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        traceback.print_exc()
        on_failure(error)
        return 1
    finally:
        # What the interpreter does at exit. The threads and children that it left running are part of the program.
        join_threads()
        for child in multiprocessing.active_children():
            if not child.daemon:
                child.join()
    return 0
