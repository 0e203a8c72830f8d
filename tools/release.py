"""Builds a manylinux wheel with a binary for each given minor release of torch, or a CMake package for each.

The wheel is for the Python that runs this. The Makefile provides the tools that it calls.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import portable_compiler

ROOT = Path(__file__).resolve().parents[1]
# The user's torch has loaded these before torchferry is imported.
TORCH_LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")


def run(*command: str | Path, variables: dict[str, str] | None = None) -> None:
    subprocess.run(command, check=True, env=os.environ | (variables or {}))


@dataclass
class Builder:
    work: Path
    compiler: dict[str, str]

    def _variables(self, minor: str) -> dict[str, str]:
        """Fetches the minor's first release, whose symbols the later ones keep, and returns a build's variables."""
        folder = self.work / f"torch-{minor}"
        options = ["--quiet", "--python", sys.executable, "--no-deps", "--only-binary=:all:"]
        run("uv", "pip", "install", *options, "--target", folder, f"torch=={minor}.0")
        return self.compiler | {"PYTHONPATH": str(folder)}

    def wheel(self, minors: Sequence[str], scratch: Path, dist: Path) -> None:
        """Builds an ordinary wheel per minor and joins them. They differ only in their folder under `_binaries`."""
        joined = scratch / "joined"
        for minor in minors:
            build_dir = self.work / f"wheel-{sys.implementation.cache_tag}-{minor}"
            options = ["--wheel", "--no-isolation", f"-Cbuild-dir={build_dir}", f"--outdir={scratch / minor}"]
            run(sys.executable, "-m", "build", *options, ROOT, variables=self._variables(minor))
            shutil.unpack_archive(next((scratch / minor).iterdir()), joined, "zip")
        for library in joined.rglob("*.so"):
            run("patchelf", "--set-rpath", "$ORIGIN", library)  # conda-forge's compiler adds its own folder.
        run("wheel", "pack", "--dest-dir", scratch, joined)
        options = [f"--plat={portable_compiler.PLATFORM}", "--only-plat", f"--wheel-dir={dist}"]
        options += [f"--exclude={name}" for name in TORCH_LIBRARIES]
        run("auditwheel", "repair", *options, *scratch.glob("*.whl"))

    def cmake_packages(self, minors: Sequence[str], scratch: Path, dist: Path) -> None:
        for minor in minors:
            build_dir = self.work / f"cmake-{minor}"
            options = ["-GNinja", f"-DPython_EXECUTABLE={sys.executable}", f"-DCPACK_PACKAGE_DIRECTORY={scratch}"]
            run("cmake", "-S", ROOT, "-B", build_dir, *options, variables=self._variables(minor))
            run("cmake", "--build", build_dir, "--target", "package")
        for package in scratch.glob("*.tar.gz"):
            shutil.copy(package, dist)


def minor_release(text: str) -> str:
    if re.fullmatch(r"\d+\.\d+", text) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a minor release, such as 2.14")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("product", choices=["wheel", "cmake-packages"])
    parser.add_argument("minors", nargs="+", type=minor_release, metavar="MINOR", help="such as 2.14")
    parser.add_argument("--work", type=Path, required=True, help="keeps the compiler, torch and the builds")
    parser.add_argument("--dist", type=Path, required=True, help="gets the product")
    options = parser.parse_args()
    work, dist = options.work.absolute(), options.dist.absolute()
    dist.mkdir(parents=True, exist_ok=True)
    builder = Builder(work, portable_compiler.set_up(work / "compiler"))
    build = builder.wheel if options.product == "wheel" else builder.cmake_packages
    with tempfile.TemporaryDirectory() as scratch:
        try:
            build(options.minors, Path(scratch), dist)
        except subprocess.CalledProcessError as error:
            sys.exit(f"This failed: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
