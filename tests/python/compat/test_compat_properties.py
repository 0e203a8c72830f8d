"""Each drop-in against the real function, on random nested inputs."""

import pytest
import torch
from accelerate.utils import operations
from helpers import TYPE
from lightning.fabric.utilities import apply_func
from random_batches import Batches, describe
from torch.distributed import utils as ddp

from torchferry import compat
from torchferry._adapters.accelerate import ACCELERATE

pytestmark = pytest.mark.integrations

SEEDS = 60
DEVICE = torch.device(TYPE, 1)
CPU = torch.device("cpu")
EVERYWHERE = ["cpu", "cpu", "pinned", f"{TYPE}:0", f"{TYPE}:1"]


def compare(drop_in, real, seeds=SEEDS):
    compared = 0
    for seed in range(seeds):
        theirs, ours = (Batches(seed, EVERYWHERE).batch() for _ in range(2))
        try:
            expected = real(theirs)
        except ValueError as error:
            assert "cast a BatchFeature" in str(error)
            with pytest.raises(ValueError, match="cast a BatchFeature"):
                drop_in(ours)
            continue
        assert describe([ours, drop_in(ours)], {}) == describe([theirs, expected], {}), f"seed {seed}"
        compared += 1
    assert compared > seeds // 2


@pytest.mark.parametrize("device", [DEVICE, TYPE, 2, "cpu", "cpu:0", "meta", torch.complex128, None], ids=str)
def test_send_to_device(device):
    if device == 2 and TYPE != "cuda" and ACCELERATE.is_older_than("1.16"):
        pytest.skip("this release gives an object's own `to` the bare index, and the drop-in names the accelerator")
    compare(lambda batch: compat.send_to_device(batch, device), lambda batch: operations.send_to_device(batch, device))


@pytest.mark.parametrize("skip_keys", ["skipped", ["a", 3, None], ()], ids=str)
def test_send_to_device_without_blocking_and_with_skipped_keys(skip_keys):
    compare(
        lambda batch: compat.send_to_device(batch, DEVICE, True, skip_keys),
        lambda batch: operations.send_to_device(batch, DEVICE, True, skip_keys),
    )


def test_send_to_device_without_blocking_to_the_cpu_equals_the_blocking_original():
    compare(lambda batch: compat.send_to_device(batch, CPU, True), lambda batch: operations.send_to_device(batch, CPU))


@pytest.mark.parametrize("device", [DEVICE, TYPE, 2, "cpu", "meta", torch.complex128, None], ids=str)
def test_move_data_to_device(device):
    compare(
        lambda batch: compat.move_data_to_device(batch, device),
        lambda batch: apply_func.move_data_to_device(batch, device),
    )


@pytest.mark.parametrize(("device", "side_stream"), [(DEVICE, False), (DEVICE, True), (CPU, False)], ids=str)
def test_recursive_to(device, side_stream):
    compare(
        lambda batch: compat.recursive_to(batch, device, side_stream),
        lambda batch: ddp._recursive_to(batch, device, False),
    )


@pytest.mark.parametrize(
    "split",
    [lambda x: ((x, 1), {"key": x}), lambda x: ((x,), None), lambda x: ((), {"key": x}), lambda x: ((), {})],
    ids=["both", "args", "kwargs", "neither"],
)
def test_to_kwargs(split):
    compare(
        lambda batch: compat.to_kwargs(*split(batch), DEVICE, True),
        lambda batch: ddp._to_kwargs(*split(batch), DEVICE, False),
        seeds=SEEDS // 3,
    )


@pytest.mark.usefixtures("small_staging")
def test_batches_larger_than_the_staging_area():
    compare(lambda batch: compat.send_to_device(batch, DEVICE), lambda batch: operations.send_to_device(batch, DEVICE))
