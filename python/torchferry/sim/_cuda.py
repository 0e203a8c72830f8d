"""`--cuda`: runs PyTorch's CUDA build on the simulator, through a stand-in for CUDA's runtime."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import torch

from torchferry import _sim
from torchferry._adapters.torch.simulator import fit_cuda_to_stand_in, replace_nccl_with_gloo
from torchferry.sim import _children


def is_active() -> bool:
    return _sim.device_type() == "cuda"


def restart(devices: int, arguments: list[str]) -> NoReturn:
    """Replaces this process with `python arguments` on the stand-in runtime. _startup/sitecustomize.py takes over."""
    if torch.version.cuda is None:
        sys.exit(
            f"--cuda needs a CUDA build of torch, and torch {torch.__version__} is not one. Install one, for example "
            "with `pip install --force-reinstall torch` from PyPI. It needs no GPU, driver or toolkit."
        )
    if "TORCHFERRY_CUDA" in os.environ and not is_active():
        sys.exit(
            "--cuda could not load its runtime before torch. It needs PYTHONPATH: run Python without -E, -I or -S."
        )
    runtime = Path(_sim.__file__).with_name("libferry_cuda.so")
    _children.set_up_at_startup("TORCHFERRY_CUDA", runtime=str(runtime), devices=devices)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # It is about this machine's real GPUs.
    os.execv(sys.executable, [sys.executable, *arguments])


def finish_setup() -> None:
    """Called once torch has been imported on the stand-in runtime."""
    _sim.replace_cuda_kernels()
    torch.backends.mha.set_fastpath_enabled(False)  # It uses nested tensors.
    fit_cuda_to_stand_in()
    if torch.distributed.is_available():
        replace_nccl_with_gloo(
            lambda: print("torchferry: NCCL needs GPUs, so --cuda uses gloo in its place.", file=sys.stderr)
        )
    _children.report_to_parent()
