import copy
import pickle

import pytest
import torch
from offload_models import BLOCK, WIDTH, Layer, Stack, allocated, assert_agree, counted, on_meta, sample
from support import TYPE
from torch import nn

import torchferry as ferry
from torchferry.sim._testing import busy


def spread(*targets):
    return {f"layers.{index}": target for index, target in enumerate(targets)}


def dispatched(model, device_map, **options):
    reference = copy.deepcopy(model)
    return ferry.dispatch(model, device_map, **options), reference


MAPS = [
    spread(1, 1, 2, 2, 3, 3, 1, 1),
    spread(f"{TYPE}:1", torch.device(f"{TYPE}:2"), *["cpu"] * 6),
    {"": "cpu", "layers.3.linear": 2, "layers.6.linear.bias": 2},
    {"": 1},
]


@pytest.mark.parametrize("device_map", [*MAPS, {"": "cpu"}])
@pytest.mark.parametrize("origin", ["cpu", f"{TYPE}:0", f"{TYPE}:2"])
def test_outputs_return_to_the_device_of_the_input(device_map, origin):
    model, reference = dispatched(Stack(), device_map)
    x = sample()
    for _ in range(2):
        output = model(x.to(origin))
        assert output.device == torch.device(origin)
        torch.testing.assert_close(output.cpu(), reference(x))
    torch.testing.assert_close(ferry.restore(model).state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device_map", MAPS)
def test_a_warm_forward_from_cpu_inputs_makes_no_host_wait(device_map):
    model, reference = dispatched(Stack(), device_map)
    x, outputs = sample(), []
    assert_agree(model, reference, x)
    with busy(f"{TYPE}:1"), busy(f"{TYPE}:2"):
        assert counted(lambda: outputs.append(model(x)))["host_waits"] == 0
        assert outputs[0].is_cpu and outputs[0].shape == (2, WIDTH)
    torch.testing.assert_close(outputs[0], reference(x))
    assert type(outputs[0]) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda output: torch.from_numpy(output.numpy()),
        lambda output: torch.tensor(output.tolist()),
        lambda output: torch.cat([output, output])[:2],
        lambda output: torch.empty(2, WIDTH).copy_(output),
        lambda output: pickle.loads(pickle.dumps(output)),
        lambda output: ferry.to([output], f"{TYPE}:3")[0].cpu(),
        lambda output: output.mul_(2) / 2,
        lambda output: torch.as_tensor(output, dtype=torch.float64).float(),
        torch.from_dlpack,
        copy.deepcopy,
    ],
)
def test_any_use_of_an_output_sees_its_final_values(use, mode):
    model, reference = dispatched(Stack(2), spread(1, 2))
    x = sample()
    with mode():
        torch.testing.assert_close(use(model(x)), reference(x))


def test_weights_on_cpu_and_disk_take_two_slots_unless_the_budget_says_more():
    reference, device_map = Stack(), spread(1, 2, "cpu", "cpu", "cpu", "disk", "disk", "disk")
    for budget, blocks in ((None, 3), (BLOCK, 2), (5 * BLOCK, 5)):
        before = allocated()
        model = ferry.dispatch(on_meta(Stack), device_map, budget=budget, checkpoint=reference.state_dict())
        assert round((allocated() - before) / BLOCK) == blocks
        assert_agree(model, reference)
        ferry.restore(model)


def test_a_tie_across_devices_holds_again_after_restore():
    model = Stack(2)
    tied = model.layers[1].linear.weight = model.layers[0].linear.weight
    model, reference = dispatched(model, spread(1, 2))
    assert_agree(model, reference)
    assert [layer.linear.weight is tied for layer in ferry.restore(model).layers] == [True, True]
    assert_agree(model, reference)


def test_the_models_skip_keys_are_honoured():
    class Notes(Layer):
        def forward(self, x, cache, mask):
            assert cache.is_cpu and mask.device == x.device
            return super().forward(x)

    class Model(Stack):
        _skip_keys_device_placement = "cache"

        def forward(self, x, cache):
            for layer in self.layers:
                x = layer(x, cache=cache, mask=cache)
            return {"output": x, "cache": x + 1}

    outputs = ferry.dispatch(Model(2, Notes), spread(1, 2))(sample(), cache=torch.ones(1))
    assert outputs["output"].is_cpu and outputs["cache"].device == torch.device(f"{TYPE}:2")


@pytest.mark.parametrize(
    ("device_map", "error", "message"),
    [
        ({"0": 1}, ValueError, "leaves out the parameter '1.weight'"),
        ({"0": 1, "1.weight": 1}, ValueError, "leaves out the parameter '1.bias'"),
        ({"": 1, "7": 2}, ValueError, "names '7'"),
        ({"0": 1, "1": "disk"}, ValueError, "'1' on 'disk', which needs a checkpoint"),
        ({"0": 1, "1": "gpu"}, ValueError, "'1' on 'gpu'"),
        ({"0": 1, "1": 99}, ValueError, "'1' on 99"),
        ("auto", TypeError, "infer_auto_device_map"),
    ],
)
def test_a_bad_map_is_named_and_the_model_left_alone(device_map, error, message):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    with pytest.raises(error, match=message):
        ferry.dispatch(model, device_map)
    assert model(sample()).is_cpu
