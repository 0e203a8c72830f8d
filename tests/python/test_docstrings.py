"""Runs the example in the docstring of each public name."""

import doctest
import importlib
import inspect
import subprocess
import sys

import pytest

import torchferry as ferry

MODULES = ["torchferry", "torchferry.compat", "torchferry.lightning", "torchferry.sim"]
# A constant, and classes whose instances only torchferry makes.
WITHOUT_EXAMPLE = {
    "__version__",
    "PrefetchStats",
    "Prefetcher",
    "Stats",
    "Transfer",
    "Access",
    "Race",
    "RaceError",
    "Report",
}
pytestmark = pytest.mark.subprocess


def run_examples(module):
    ferry.sim.enable(devices=4)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name in module.__all__:
        if name not in WITHOUT_EXAMPLE:
            example = doctest.DocTestParser().get_doctest(inspect.getdoc(getattr(module, name)), {}, name, None, 0)
            failed, attempted = runner.run(example)
            assert attempted and not failed, name


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_hold(module):
    """In a new process, because examples change its settings."""
    finished = subprocess.run([sys.executable, __file__, module], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr


if __name__ == "__main__":
    run_examples(importlib.import_module(sys.argv[1]))
