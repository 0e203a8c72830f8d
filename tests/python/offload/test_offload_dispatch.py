import copy

import pytest
import torch
from helpers import TYPE
from offload_models import BLOCK, WIDTH, Layer, Stack, allocated, assert_agree, counted, on_meta, sample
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


def test_outputs_return_to_the_host_if_the_only_input_is_a_librarys_batch():
    class Packed(Stack):
        def forward(self, sequences):
            return super().forward(sequences.data)

    model, reference = dispatched(Packed(), MAPS[1])
    sequences = nn.utils.rnn.pack_sequence([sample().view(-1, WIDTH)])
    torch.testing.assert_close(model(sequences), reference(sequences))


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
def test_a_warm_forward_waits_only_for_an_output_on_the_cpu(device_map):
    model, reference = dispatched(Stack(), device_map)
    x, outputs = sample(), []
    on_device = x.to(f"{TYPE}:1")
    assert_agree(model, reference, x)
    with busy(f"{TYPE}:1"), busy(f"{TYPE}:2"):
        assert counted(lambda: outputs.append(model(on_device)))["host_waits"] == 0
    assert counted(lambda: outputs.append(model(x)))["host_waits"] == 1
    assert type(outputs[1]) is torch.Tensor
    torch.testing.assert_close(outputs, [reference(x)] * 2, check_device=False)


def test_the_map_is_shown_until_restore():
    model = ferry.dispatch(Stack(), MAPS[2])
    assert model.hf_device_map == MAPS[2]
    assert not hasattr(ferry.restore(model), "hf_device_map")


def test_a_host_budget_sends_the_rest_of_cpu_to_disk():
    reference = Stack()
    options = {"host_budget": 3 * BLOCK, "checkpoint": reference.state_dict()}
    model = ferry.dispatch(on_meta(Stack), spread(1, *["cpu"] * 7), **options)
    assert f"{3 * BLOCK / 2**20:.2f} MiB pinned, {4 * BLOCK / 2**20:.2f} MiB on disk" in repr(model)
    assert_agree(model, reference)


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


@pytest.mark.parametrize("attribute", ["_skip_keys_device_placement", "_skip_keys"])
def test_the_models_skip_keys_are_honoured(attribute):
    class Notes(Layer):
        def forward(self, x, cache, mask):
            assert cache.is_cpu and mask.device == x.device
            return super().forward(x)

    class Model(Stack):
        def forward(self, x, cache):
            for layer in self.layers:
                x = layer(x, cache=cache, mask=cache)
            return {"output": x, "cache": x + 1}

    setattr(Model, attribute, "cache")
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
