"""Runs this Python on the stand-in CUDA runtime, which it builds on first use.

usage: python tests/standin/run.py ARGUMENT...   (the arguments are Python's own, such as -m pytest)
"""

import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
CACHE = SOURCES.parents[1] / "build" / "standin"
SONAME = "libcuda.so.1"
CUDA_LIBRARIES = ("libc10_cuda.so", "libcaffe2_nvrtc.so", "libtorch_cuda.so", "libtorch_nvshmem.so")


def tool(*command: str | Path, stdin: str | None = None) -> str:
    try:
        return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout
    except FileNotFoundError:
        sys.exit(f"standin: building the runtime needs {command[0]}, which is not installed.")
    except subprocess.CalledProcessError as error:
        sys.exit(f"standin: {command[0]} failed with status {error.returncode}.")


def find_torch() -> tuple[Path, int]:
    """Torch's folder and the major version of its CUDA, without the seconds that an import takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"standin: {sys.executable} has no torch.")
    folder = Path(spec.origin).parent
    version = re.search(r"^cuda\b.*= ['\"](\d+)\.", (folder / "version.py").read_text(), re.MULTILINE)
    if version is None:
        sys.exit(f"standin: the torch in {folder} is not a CUDA build.")
    return folder, int(version[1])


def places(torch_folder: Path, relative: str) -> list[Path]:
    """conda keeps libraries and headers in the environment, which holds torch in lib/python3.N/site-packages."""
    return [path for root in (torch_folder, torch_folder / "../../../..") if (path := root / relative).exists()]


def driver_functions(*nm_arguments: str | Path) -> set[str]:
    return set(re.findall(r" (cu(?!File)[A-Z]\w+)$", tool("nm", *nm_arguments), re.MULTILINE))


def build(torch_folder: Path) -> Path:
    """The library for this torch. It has to define every driver function that torch links, or torch will not load."""
    libraries = [path for name in CUDA_LIBRARIES for path in places(torch_folder, f"lib/{name}")]
    linked = driver_functions("--dynamic", "--undefined-only", *libraries)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    inputs = sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h"), Path(__file__).resolve()])
    recipe = "\n".join([*compiler, *sorted(linked), *(path.read_text() for path in inputs)])
    library = CACHE / hashlib.sha256(recipe.encode()).hexdigest()[:12] / SONAME
    if library.exists():
        return library

    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        code, shared = Path(scratch, "standin.o"), Path(scratch, SONAME)
        unit = "".join(f'#include "{path}"\n' for path in inputs if path.suffix == ".cpp")
        flags = ("-std=c++20", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden")
        tool(*compiler, *flags, "-c", "-x", "c++", "-", "-o", code, stdin=unit)
        refusals = [f"-Wl,--defsym={name}=standin_unsupported" for name in linked - driver_functions(code)]
        # A preloaded library comes first, and must not force its C++ library on torch, which may need a newer one.
        private_runtime = ("-static-libstdc++", "-Wl,--exclude-libs=ALL")
        tool(*compiler, "-shared", code, f"-Wl,-soname={SONAME}", *private_runtime, *refusals, "-ldl", "-o", shared)
        shared.replace(library)
    return library


def foreach_table(torch_folder: Path, cuda_major: int) -> dict[str, str]:
    """The dimensions of the argument of `_foreach_copy_`'s kernel. Where a header has two, CUDA 13 gets the first."""
    header = next(map(Path.read_text, places(torch_folder, "include/ATen/native/cuda/MultiTensorApply.cuh")), "")
    settings = {}
    for dimension in ("tensors", "blocks"):
        at_depth_two = re.findall(rf"depth_to_max_{dimension}\[5\] =\s*\{{\d+, (\d+),", header)
        if not at_depth_two:
            sys.exit(f"standin: this torch has no MultiTensorApply.cuh that defines depth_to_max_{dimension}.")
        settings[f"STANDIN_FOREACH_{dimension.upper()}"] = at_depth_two[0 if cuda_major >= 13 else -1]
    return settings


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        sys.exit(__doc__)
    torch_folder, cuda_major = find_torch()
    environment = {**os.environ, **foreach_table(torch_folder, cuda_major)}
    for variable, path in (("LD_PRELOAD", build(torch_folder)), ("PYTHONPATH", SOURCES)):
        environment[variable] = f"{path}:{os.environ.get(variable, '')}".rstrip(":")
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
