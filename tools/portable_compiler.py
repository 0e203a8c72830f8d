"""A compiler whose output needs no newer glibc or libstdc++ than torch's wheels do, from conda-forge's packages."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

PLATFORM = f"manylinux_2_28_{platform.machine()}"
_CONDA_PLATFORM = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"


def _install(prefix: Path, *packages: str) -> None:
    if shutil.which("micromamba") is None:
        sys.exit("A portable build takes its compiler from conda-forge. Install micromamba and put it on PATH.")
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", prefix, *packages], check=True)


def set_up(folder: Path) -> dict[str, str]:
    """Installs the compiler in `folder` unless it is there, and returns the variables that make CMake use it."""
    compiler, old_runtime, linker_script = folder / "gcc", folder / "old-runtime", folder / "libstdc++.so"
    if not linker_script.exists():
        # From GCC 13 on, <iostream> would pull a second set of standard streams out of the static library.
        _install(compiler, f"gxx_impl_{_CONDA_PLATFORM}=12", f"sysroot_{_CONDA_PLATFORM}=2.28")
        _install(old_runtime, "--no-deps", "libstdcxx-ng=7")
        # As in the manylinux images: link to an old libstdc++, and copy in the few functions that it lacks.
        linker_script.write_text(f'INPUT("{old_runtime}/lib/libstdc++.so.6" -l:libstdc++.a)\n')
    return {
        "CXX": str(compiler / "bin" / f"{platform.machine()}-conda-linux-gnu-g++"),
        "LDFLAGS": f'-L"{folder}" -Wl,--exclude-libs,libstdc++.a',
    }
