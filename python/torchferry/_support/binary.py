"""Stops an import under another torch than the build's: LibTorch's C++ interface breaks without a sign."""

import json
import shlex
import sys
from importlib import metadata

import torch

from torchferry._build import TORCH_VERSION


def _origin() -> str:
    """Where this copy was installed from, as pip takes it."""
    try:
        record = json.loads(metadata.distribution("torchferry").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return "<the torchferry source folder>"
    url: str = record["url"]
    if vcs := record.get("vcs_info"):
        return shlex.quote(f"{vcs['vcs']}+{url}@{vcs['commit_id']}")
    return "<the torchferry source folder>" if url.endswith(".whl") else shlex.quote(url)


if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"torchferry was built against torch {TORCH_VERSION}, but torch {torch.__version__} is installed. "
        f"Rebuild it with:\n  {shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps "
        f"--no-cache-dir {_origin()}"
    )
