"""Picks the compiled modules that fit the installed torch. LibTorch's C++ interface breaks without a sign.

`_binaries` has a folder for each torch that this copy was built against, named after its version. Importing this module
adds the right one to the package's search path, so that `torchferry._C` and `torchferry._sim` are found there.
"""

import importlib
import json
import re
import shlex
import sys
from collections.abc import Collection
from importlib import machinery, metadata
from pathlib import Path
from typing import NoReturn

import torch

# PyTorch's own CPU and CUDA releases. Nightlies, ROCm, XPU and the builds of conda or a vendor do not match.
_OFFICIAL_RELEASE = re.compile(r"(?P<minor>\d+\.\d+)\.\d+\+(cpu|cu\d+)")


def _family(version: str) -> str:
    """What the versions that can share a binary have in common: an official release's minor, or else all of it."""
    official = _OFFICIAL_RELEASE.fullmatch(version)
    return official["minor"] if official else version


def choose(built: Collection[str], installed: str) -> str | None:
    """The version in `built` whose binary serves torch `installed`, if there is one."""
    if installed in built:
        return installed
    return next((version for version in sorted(built) if _family(version) == _family(installed)), None)


def _installation_record(name: str) -> str:
    try:
        return metadata.distribution("torchferry").read_text(name) or ""
    except metadata.PackageNotFoundError:
        return ""


def _source() -> str | None:
    """The source that this copy was built from, as pip takes it. A wheel does not know its own."""
    record = json.loads(_installation_record("direct_url.json") or "{}")
    url: str | None = record.get("url")
    if vcs := record.get("vcs_info"):
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return None if url is None or url.endswith(".whl") else url


def _refuse(reason: str) -> NoReturn:
    # uv's environments have no pip, and uv's own build would not see their torch.
    by_uv = _installation_record("INSTALLER").strip() == "uv"
    pip = ["uv", "tool", "run", "pip", "--python", sys.executable] if by_uv else [sys.executable, "-m", "pip"]
    source = _source()
    command = shlex.join([*pip, "install", "--force-reinstall", "--no-deps", "--no-cache-dir", source or "."])
    where = "" if source else " in a clone of torchferry"
    raise ImportError(f"{reason} To build one, run this{where}:\n  {command}")


def _load(installed: str) -> None:
    modules = Path(__file__).parents[1].glob(f"_binaries/*/_C{machinery.EXTENSION_SUFFIXES[0]}")
    built = {module.parent.name: module.parent for module in modules}
    version = choose(built, installed)
    if version is None:
        others = f", only for {', '.join(sorted(map(_family, built)))}" if built else ""
        _refuse(f"torchferry has no binary for torch {installed}{others}.")
    sys.modules["torchferry"].__path__.insert(0, str(built[version]))
    try:
        importlib.import_module("torchferry._C")
    except ImportError as error:
        _refuse(f"torchferry has no binary for torch {installed}: the one for {version} does not load ({error}).")


_load(str(torch.__version__))
