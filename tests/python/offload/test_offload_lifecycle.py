"""What an offloaded model looks like from outside, what it refuses, and what `restore` gives back."""

import copy
import inspect
import io
import pickle
import types

import pytest
import torch
from helpers import TYPE
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, allocated, assert_agree, offloaded, on_meta, sample
from torch import nn

import torchferry as ferry
from torchferry._support.sizes import parse_budget


def test_parameters_are_frozen_on_the_device_and_the_state_dict_is_real(small_slabs):
    model, reference = offloaded(Stack(), 3)
    assert all(weight.device == DEVICE and not weight.requires_grad for weight in model.parameters())
    assert list(inspect.signature(model.forward).parameters) == ["x", "order"]
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, map_location="cpu"), reference.state_dict(), rtol=0, atol=0)
    assert model.layers[0].linear.bias.tolist() == reference.layers[0].linear.bias.tolist()
    assert "layers.0.linear.bias" in repr(model.layers[0].linear.bias)


@pytest.mark.parametrize("origin", ["cpu", f"{TYPE}:2"])
def test_restore_undoes_it_all(origin):
    model = Stack().to(origin)
    model.layers.append(nn.BatchNorm1d(WIDTH, device=origin))
    with torch.enable_grad():
        model(sample().to(origin)).sum().backward()
    model.layers[1].requires_grad_(False)
    parameters, attributes = list(model.parameters()), [set(vars(module)) for module in model.modules()]
    before = allocated()
    with pytest.warns(UserWarning, match="train=True"):
        model, reference = offloaded(model, 3)
    assert_agree(model, reference.cpu(), runs=1)

    assert ferry.restore(ferry.restore(model)) is model
    assert allocated() == before
    assert [set(vars(module)) for module in model.modules()] == attributes
    for now, earlier, expected in zip(model.parameters(), parameters, reference.parameters(), strict=True):
        assert now is earlier and type(now) is nn.Parameter and not vars(now) and now.grad is not None
        assert now.device == torch.device(origin) and now.requires_grad == expected.requires_grad
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    with torch.enable_grad():
        model(sample().to(origin)).sum().backward()
    assert_agree(ferry.offload(model.requires_grad_(False), DEVICE, budget=2 * BLOCK), reference)


def test_a_model_made_in_inference_mode_is_offloaded_and_restored():
    with torch.inference_mode():
        model, reference = offloaded(Stack(), 3)
        assert_agree(model, reference)
    assert_agree(ferry.restore(model), reference)


def test_a_model_is_offloaded_between_a_forward_and_its_backward_under_autocast():
    model = Stack()
    with torch.enable_grad(), torch.autocast("cpu"):
        loss = model(sample()).sum()
        ferry.restore(ferry.offload(model, DEVICE, budget=3 * BLOCK))
    loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_buffer_that_a_forward_makes_comes_back_too():
    model = Stack()
    model.register_buffer("last", None)
    model.register_forward_hook(lambda module, args, output: setattr(module, "last", output))
    output = offloaded(model)[0](sample())
    assert torch.equal(ferry.restore(model).last, output.cpu())


def test_what_is_added_later_comes_home_too():
    model, reference = offloaded(Stack())
    for one in (model, reference):
        torch.manual_seed(1)
        one.layers[2] = nn.Sequential(one.layers[2], nn.Linear(WIDTH, WIDTH))
    assert_agree(model.to(DEVICE), reference)
    assert_agree(ferry.restore(model), reference)


def test_a_wrapper_may_be_dropped_before_restore():
    wrapper, reference = offloaded(nn.Sequential(Stack()))
    assert_agree(ferry.restore(wrapper[0]), reference)


def test_a_copy_of_a_submodule_is_an_ordinary_module():
    model, reference = offloaded(Stack(), 3)
    layers = pickle.loads(pickle.dumps(copy.deepcopy(model.layers).cpu()))
    assert [set(vars(one)) for one in layers.modules()] == [set(vars(one)) for one in reference.layers.modules()]
    assert_agree(nn.Sequential(*layers), reference)
    layers[0].linear.weight.zero_()
    assert_agree(model, reference)


def test_a_patch_of_the_class_counts(monkeypatch):
    model, reference = offloaded(Stack())
    monkeypatch.setattr(Layer, "forward", lambda self, x: self.linear(x))
    assert_agree(model, reference)


def test_a_pipeline_shares_one_budget():
    pipeline = types.SimpleNamespace(components={"text": Stack(), "image": Stack(), "tokenizer": None})
    references, before = copy.deepcopy(pipeline.components), allocated()
    assert ferry.offload(pipeline, DEVICE, budget=4 * BLOCK) is pipeline
    for name in ("text", "image", "image", "text"):
        assert_agree(pipeline.components[name], references[name])
    assert allocated() - before < 4.1 * BLOCK
    with pytest.raises(ValueError, match="only a part"):
        ferry.restore(pipeline.components["text"])
    assert_agree(ferry.restore(pipeline).components["image"], references["image"])
    assert allocated() == before


def test_printing_says_where_the_weights_are():
    def build():
        return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))

    model = ferry.offload(on_meta(build), DEVICE, budget="3MiB", host_budget="2MiB", checkpoint=build().state_dict())
    assert f"offloaded to {DEVICE}: 1.00 MiB resident, 2.00 MiB pinned, 5.00 MiB on disk" in repr(model)


@pytest.mark.parametrize("move", [nn.Module.cpu, lambda model: model.to(f"{TYPE}:0", torch.float64)])
def test_a_move_leaves_it_where_it_is_and_says_so(move):
    model, reference = offloaded(Stack(), 3)
    with pytest.warns(UserWarning, match=rf"stays on {DEVICE}.*restore"):
        move(model)
    assert {weight.device for weight in model.parameters()} == {DEVICE}
    dtype = next(move(reference).parameters()).dtype
    assert_agree(model, reference.cpu(), sample().to(dtype))


@pytest.mark.parametrize(
    "act",
    [
        lambda model: model.layers[0].linear.weight.t_(),
        lambda model: model.load_state_dict(Stack().state_dict(), assign=True),
        lambda model: ferry.offload(model, DEVICE, checkpoint=Stack().state_dict()),
        lambda model: ferry.offload(model.layers[0], DEVICE),
        lambda model: ferry.dispatch(nn.Sequential(model), {"": DEVICE}),
        lambda model: ferry.restore(model.layers[0]),
        copy.deepcopy,
        pickle.dumps,
    ],
)
def test_what_cannot_work_says_so_and_changes_nothing(act):
    model, reference = offloaded(Stack(), 3)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"(?i)restore"):
        act(model)
    assert_agree(model.to(DEVICE).float(), reference)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": BLOCK - 1}, ValueError, r"16,639 bytes, but the block 'layers.0' \(Layer\) alone needs 16,640"),
        ({"budget": "6G"}, ValueError, "'6GiB'"),
        ({"budget": 0.5}, ValueError, "number of bytes"),
        ({"budget": -1}, ValueError, "budget"),
        ({"budget": float("nan")}, ValueError, "budget"),
        ({"budget": True}, TypeError, "budget"),
        ({"host_budget": "much"}, ValueError, "host_budget"),
        (
            {"budget": 2 * BLOCK, "host_budget": BLOCK},
            ValueError,
            "133,120 bytes of streamed weights are in no checkpoint",
        ),
        ({"train": "yes"}, TypeError, "train"),
        ({"blocks": [nn.Conv2d]}, ValueError, "Conv2d"),
        ({"blocks": [Layer()]}, TypeError, "classes"),
        ({"budget": "101%"}, ValueError, "at most 100%"),
        ({"device": []}, ValueError, "at least one"),
        ({"device": [DEVICE, DEVICE]}, ValueError, "only once"),
        ({"device": [DEVICE, "cpu"]}, ValueError, "only accelerators"),
        ({"checkpoint": 3}, TypeError, "checkpoint"),
        ({"device": "meta"}, ValueError, "meta"),
        ({"device": f"{TYPE}:99"}, RuntimeError, f"{TYPE}:99"),
    ],
)
def test_bad_arguments_leave_the_model_alone(options, error, message):
    model = Stack()
    reference = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        ferry.offload(model, **{"device": DEVICE, **options})
    assert all(weight.is_cpu and weight.requires_grad for weight in model.parameters())
    assert_agree(model, reference)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("6GiB", 6 << 30),
        (" 1.5 GB", 1_500_000_000),
        ("800mib", 800 << 20),
        ("4096", 4096),
        (2e9, 2_000_000_000),
        ("12.5 %", 125),
    ],
)
def test_budgets_are_read_as_bytes(text, nbytes):
    assert parse_budget(text, lambda: 1000) == nbytes
