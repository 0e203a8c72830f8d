"""How a budget is spent, changed and spread over devices."""

import copy
import random
import types

import pytest
import torch
from helpers import TYPE
from offload_models import (
    BLOCK,
    DEVICE,
    WIDTH,
    Layer,
    Stack,
    allocated,
    assert_agree,
    counted,
    offloaded,
    on_meta,
    sample,
)
from torch import nn

import torchferry as ferry
from torchferry.sim._testing import Fault, failing


def moved_by(model):
    x = sample().to(DEVICE)
    for _ in range(3):
        model(x)
    return counted(lambda: [model(x) for _ in range(4)])["bytes"] // 4


@pytest.mark.parametrize("seed", range(4))
def test_a_larger_budget_never_moves_more(seed):
    rng = random.Random(seed)

    def block():
        inner = WIDTH * rng.choice([1, 1, 1, 2, 3, 9])
        return nn.Sequential(nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH))

    model = Stack(10, block)
    total = sum(one.nbytes for one in model.parameters())
    moved = [moved_by(ferry.offload(model, DEVICE, budget=total * share // 100)) for share in range(40, 104, 3)]
    assert moved == sorted(moved, reverse=True) and moved[-1] == 0


def test_a_pipelines_denoiser_stays_before_its_encoder():
    pipeline = types.SimpleNamespace(components={"text_encoder": Stack(), "transformer": Stack(), "vae": Stack()})
    ferry.offload(pipeline, DEVICE, budget=10 * BLOCK + 2048)
    assert moved_by(pipeline.components["transformer"]) == 0


def test_a_share_is_one_of_the_free_memory_without_the_earlier_plan():
    before = allocated()
    ferry.sim.set_memory_limit(before + 10 * BLOCK, DEVICE)
    model, reference = offloaded(Stack(), budget="30%")
    assert 2 * BLOCK < allocated() - before <= 3 * BLOCK + 2048
    ferry.offload(model, DEVICE, budget="70%")
    assert 6 * BLOCK < allocated() - before <= 7 * BLOCK + 4096
    assert_agree(model, reference)


def test_a_new_plan_keeps_changes_casts_and_what_trains():
    model = Stack().requires_grad_(False)
    model.layers[3].requires_grad_()
    model, reference = offloaded(model, 4, train=True)
    parameters = list(model.parameters())
    for one in (model, reference):
        one.layers[5].linear.weight.data.mul_(2)
        one.double()
    ferry.offload(model, DEVICE, budget=12 * BLOCK)
    assert all(one is other for one, other in zip(parameters, model.parameters(), strict=True))
    assert [one.requires_grad for one in parameters] == [one.requires_grad for one in reference.parameters()]
    assert_agree(model, reference, sample().double())


@pytest.mark.parametrize("host_budget", [0, 3 * BLOCK])
def test_a_new_plan_leaves_a_checkpoint_on_disk(tmp_path, host_budget):
    reference = Stack()
    torch.save(reference.state_dict(), tmp_path / "weights.pt")
    model = on_meta(Stack)
    ferry.offload(model, DEVICE, budget=2 * BLOCK, host_budget=host_budget, checkpoint=tmp_path / "weights.pt")
    (tmp_path / "weights.pt").unlink()
    wrapped = nn.Sequential(model)
    for slots, on_disk in ((9, 0), (2, 8 * BLOCK - host_budget)):
        ferry.offload(wrapped, DEVICE, budget=slots * BLOCK)
        assert f"{on_disk / 2**20:.2f} MiB on disk" in repr(wrapped)
        assert_agree(model, reference)
    assert all(one.is_meta and one.requires_grad for one in ferry.restore(wrapped).parameters())


def test_a_new_plan_keeps_what_was_written_over_a_checkpoint():
    reference = Stack()
    model = on_meta(Stack)
    ferry.offload(model, DEVICE, budget=5 * BLOCK, host_budget="1MiB", checkpoint=copy.deepcopy(reference.state_dict()))
    for layer in (*model.layers, *reference.layers):
        layer.linear.weight.data.mul_(2)
    for slots in (2, 7):
        assert_agree(ferry.offload(model, DEVICE, budget=slots * BLOCK), reference)


def test_a_plan_that_fails_leaves_the_earlier_one():
    model, reference = offloaded(Stack(), 4)
    before = moved_by(model)
    with pytest.raises(ValueError, match="budget is 10 bytes"):
        ferry.offload(model, DEVICE, budget=10)
    assert moved_by(model) == before
    assert_agree(model, reference)
    assert all(one.is_cpu and one.requires_grad for one in ferry.restore(model).parameters())


@pytest.mark.parametrize("nth", [2, 20])
def test_a_plan_that_fails_midway_keeps_a_checkpoints_buffers(nth):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)) for _ in range(6)))

    reference, x = build(), torch.randn(8, 64)
    reference(3 * x + 1)
    model = ferry.offload(build().eval(), DEVICE, budget="50KiB", checkpoint=copy.deepcopy(reference.state_dict()))
    with failing(Fault.COPY, nth), pytest.raises(RuntimeError):
        ferry.offload(model, DEVICE, budget="1MiB")
    torch.testing.assert_close(model(x).cpu(), reference.eval()(x))


def test_nothing_is_lost_if_the_earlier_plan_no_longer_fits():
    reference = nn.Sequential(*(nn.Conv1d(64, 64, 1) for _ in range(6))).half()
    model = copy.deepcopy(reference).to("meta")
    ferry.offload(model, DEVICE, budget="12KiB", checkpoint=copy.deepcopy(reference.state_dict()))
    for one in (model, reference):
        one[2].weight.data.mul_(3)
        one.float()
    with pytest.raises(ValueError, match="1,024 bytes"), pytest.warns(UserWarning, match="runs on the CPU"):
        ferry.offload(model, DEVICE, budget="1KiB")
    x = torch.randn(1, 64, 3)
    torch.testing.assert_close(ferry.offload(model, DEVICE, budget="40KiB")(x).cpu(), reference(x))


def test_a_new_plan_keeps_the_rounding_and_the_ties_of_weights_on_disk():
    reference, model = Stack(), on_meta(Stack)
    ferry.offload(model, DEVICE, budget=2 * BLOCK, checkpoint=copy.deepcopy(reference.state_dict()))
    for one in (model, reference):
        one.bfloat16().float()
        one.layers[1].linear.weight.data = one.layers[2].linear.weight.data
    ferry.offload(model, DEVICE, budget=3 * BLOCK)
    for one in (model, reference):
        one.layers[2].linear.weight.data.mul_(2)
    assert_agree(model, reference)


def test_a_new_plan_can_turn_training_on():
    model = ferry.offload(Stack(), DEVICE, budget=2 * BLOCK)
    assert all(one.requires_grad for one in ferry.offload(model, DEVICE, budget="8MiB", train=True).parameters())


def test_running_out_of_memory_says_what_the_weights_hold():
    model, _ = offloaded(Stack(), 6)
    x = sample()
    model.layers[2].register_forward_hook(lambda *_: torch.empty(1 << 36, device=DEVICE))
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)weights hold 0\.10 MiB.*offload\(model, .*budget="):
        model(x)


def test_printing_gives_the_bytes_per_forward():
    model, _ = offloaded(Stack(64), 2)
    assert "up to 1.02 MiB per forward" in repr(model)
    moved_by(model)
    assert "has moved 1.02 MiB per forward, over 7" in repr(model)


class Skips(Stack):
    def forward(self, x):
        return torch.stack([x := layer(x) + x for layer in self.layers]).sum(0)


@pytest.mark.parametrize(("slots", "streamed"), [(3, 0), (2, 4)])
def test_a_list_of_devices_holds_what_it_can_and_streams_the_rest(slots, streamed):
    devices = [DEVICE, torch.device(TYPE, 2), torch.device(TYPE, 3)]
    model = Skips(8, Layer)
    reference = copy.deepcopy(model)
    before = list(map(allocated, devices))
    with ferry.sim.check():
        ferry.offload(model, devices, budget=slots * BLOCK)
        assert_agree(model, reference)
        assert model(sample()).device == DEVICE
    assert all(0 < allocated(one) - used <= slots * BLOCK + 2048 for one, used in zip(devices, before, strict=True))
    assert moved_by(model) // BLOCK == streamed
    assert_agree(ferry.restore(model), reference)
