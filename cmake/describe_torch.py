"""Prints, as a CMake list, the version and the folder of this interpreter's torch. Imports nothing of it."""

import importlib.util
import runpy
import sys
from pathlib import Path

spec = importlib.util.find_spec("torch")
if spec is None or spec.origin is None:
    sys.exit(1)
folder = Path(spec.origin).parent
version = runpy.run_path(str(folder / "version.py"))["__version__"]
print(version, folder, Path(sys.base_prefix, "include"), sep=";", end="")
