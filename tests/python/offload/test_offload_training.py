"""A backward through streamed weights gives a resident model's gradients, in the budget and without a host wait."""

import contextlib
import copy

import pytest
import torch
from helpers import MODULE, TYPE
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, allocated, counted, on_meta, sample
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import torchferry as ferry
from torchferry.sim._testing import busy

ADAPTERS = 8 * 2 * 4 * WIDTH  # bytes
BUDGET = 2 * BLOCK + ADAPTERS + 8 * 4 * WIDTH  # two slots, the adapters and the biases


@pytest.fixture(autouse=True)
def _training(_inference):
    with torch.enable_grad():
        yield


class Adapted(Layer):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 1, bias=False), nn.Dropout(0.2), nn.Linear(1, WIDTH, bias=False))

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


class Tuned(Stack):
    reentrant = None

    def __init__(self, layer=Adapted):
        super().__init__(layer=layer)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def pair(model, **options):
    resident = copy.deepcopy(model).to(DEVICE)
    return ferry.offload(model, DEVICE, **{"budget": BUDGET, "train": True, **options}), resident


def train(model, context=contextlib.nullcontext):
    """Two steps, each over two batches. Returns the gradient of the input and the trainable weights."""
    torch.manual_seed(1)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, x = torch.optim.AdamW(trainable), sample().to(DEVICE).requires_grad_()
    for _ in range(2):
        optimizer.zero_grad()
        for scale in (1, 2):
            with context():
                loss = model(scale * x).square().mean()
            loss.backward()
        optimizer.step()
    return [tensor.detach().cpu() for tensor in (x.grad, *trainable)]


def assert_trains_alike(model, resident, **options):
    torch.testing.assert_close(train(model, **options), train(resident, **options), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("source", ["host", "disk"])
def test_adapters_train_as_on_a_resident_model(reentrant, autocast, source):
    model = Tuned()
    model.reentrant = reentrant
    model.layers[5].linear.weight = model.layers[1].linear.weight
    model, resident = pair(model, checkpoint=copy.deepcopy(model.state_dict()) if source == "disk" else None)
    with ferry.sim.check():
        assert_trains_alike(model, resident, context=lambda: torch.autocast(TYPE, torch.bfloat16, enabled=autocast))
    torch.testing.assert_close(ferry.restore(model).state_dict(), resident.cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_warm_step_loads_each_block_once_each_way_and_keeps_none(reentrant, autocast):
    model, x = pair(Tuned())[0], sample().to(DEVICE).requires_grad_()
    model.reentrant = reentrant

    def step():
        with torch.autocast(TYPE, torch.bfloat16, enabled=autocast):
            loss = model(x).sum()
        loss.backward()

    step(), step()
    before = allocated()
    MODULE.reset_peak_memory_stats(DEVICE)
    with busy(DEVICE):
        moved = counted(step)
    assert (moved["h2d"], moved["d2h"], moved["host_waits"]) == (2 * (8 - 2), 0, 0)
    assert MODULE.max_memory_allocated(DEVICE) - before < 3 * BLOCK  # activations; casts of all weights would take 4


def test_several_forwards_a_retained_graph_and_a_second_derivative():
    def gradients(model):
        first, second = model(x).sum(), model(2 * x).square().sum()
        with torch.no_grad():
            model(x)
        model(x)  # its backward never comes
        first.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(second, x, create_graph=True)
        (first + slope.square().sum()).backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad]

    x = sample().to(DEVICE).requires_grad_()
    torch.testing.assert_close(*map(gradients, pair(Tuned().eval())))


class KeepsWeightOnContext(Adapted):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.weight = weight.t()
            return x @ context.weight

        @staticmethod
        def backward(context, gradient):
            return gradient @ context.weight.t(), None

    def forward(self, x):
        return torch.tanh(self.Product.apply(x, self.linear.weight)) + self.adapter(x)


class ScalesACast(Adapted):
    def forward(self, x):
        weight = self.linear.weight.double()
        weight[:5].mul_(2)
        return torch.tanh(x.double() @ weight).float() + self.adapter(x)


class CheckpointsAPart(Adapted):
    def forward(self, x):
        return torch.tanh(checkpoint(self.linear, x, use_reentrant=True)) + self.adapter(x)


class Recurrent(Adapted):
    def __init__(self):
        super().__init__()
        self.linear = nn.RNN(WIDTH, WIDTH // 2).requires_grad_(False)

    def forward(self, x):
        return self.linear(x)[0].repeat(1, 2) + self.adapter(x)


class Parametrizes(Adapted):
    def forward(self, x):
        parametrize.register_parametrization(self.linear, "weight", nn.Tanh())
        try:
            return super().forward(x)
        finally:
            parametrize.remove_parametrizations(self.linear, "weight", leave_parametrized=False)


class Convolves(Adapted):
    def forward(self, x):
        return nn.functional.conv1d(x[..., None], self.linear.weight[..., None]).tanh()[..., 0] + self.adapter(x)


@pytest.mark.parametrize(
    "layer", [KeepsWeightOnContext, ScalesACast, CheckpointsAPart, Recurrent, Parametrizes, Convolves]
)
def test_however_a_layer_uses_its_weights(layer):
    assert_trains_alike(*pair(Tuned(layer)))


def test_a_cast_keeps_its_values_when_the_weight_changes():
    model, casts = pair(Tuned())[0], []
    linear = model.layers[3].linear
    expected = linear.weight.cpu().double()
    linear.register_forward_hook(lambda module, *_: casts.append(module.weight.double()))
    model(sample())
    linear.weight.zero_()
    assert torch.equal(casts[0].cpu(), expected)


def write_in_a_forward(model):
    with torch.no_grad(), model.layers[3].linear.register_forward_hook(lambda linear, *_: linear.weight.neg_()[:2]):
        model(sample())


@pytest.mark.parametrize(
    ("write", "autocast"),
    [
        (lambda model: model.layers[3].linear.weight.zero_(), False),
        (lambda model: model.state_dict()["layers.3.linear.weight"].zero_(), False),
        (lambda model: model.state_dict()["layers.3.linear.weight"].zero_(), True),
        (write_in_a_forward, False),
        (write_in_a_forward, True),
    ],
)
def test_a_weight_that_changes_before_the_backward_is_an_error(write, autocast):
    model = pair(Tuned())[0]
    with torch.autocast(TYPE, torch.bfloat16, enabled=autocast):
        loss = model(sample()).sum()
    write(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_backward_inside_a_block_does_not_wait_for_its_own_caller():
    class Differentiates(Adapted):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0] + self.adapter(x) + x

    assert_trains_alike(*pair(Tuned(Differentiates), budget=BUDGET - BLOCK))


def test_a_backward_after_restore_is_an_error():
    model = pair(Tuned().requires_grad_(False))[0]
    loss = model(sample().requires_grad_()).sum()
    ferry.restore(model)
    with pytest.raises(RuntimeError, match="has been restored"):
        loss.backward()


@pytest.mark.parametrize("train_flag", [False, True])
def test_an_adapter_that_is_added_afterwards_trains(train_flag):
    models = pair(Stack().requires_grad_(False), train=train_flag)
    for model in models:
        torch.manual_seed(2)
        for layer in model.layers:
            layer.linear = nn.Sequential(layer.linear, nn.LayerNorm(WIDTH)).to(DEVICE)
    assert_trains_alike(*models)


def test_a_streamed_weight_that_is_thawed_trains():
    models = pair(Tuned())
    for model in models:
        model.layers[2].linear.weight.requires_grad_()
    torch.testing.assert_close(*map(train, models))


def test_without_train_all_is_frozen_and_a_mix_gets_a_warning():
    with pytest.warns(UserWarning, match=r"'layers.0.adapter.0.weight'.*train=True") as caught:
        model = ferry.offload(Tuned(), DEVICE)
    assert [warning.filename for warning in caught] == [__file__]
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.filterwarnings("error")
def test_beside_quantized_weights_the_mode_says_whether_the_rest_was_meant_to_train():
    model = nn.Linear(4, 4)
    model.packed = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    assert not ferry.offload(copy.deepcopy(model).eval(), DEVICE).weight.requires_grad
    with pytest.warns(UserWarning, match="train=True"):
        ferry.offload(model, DEVICE)


def test_a_dispatched_model_trains():
    model = Tuned().eval()
    resident = copy.deepcopy(model).to(DEVICE)
    ferry.dispatch(model, {"": "cpu", "layers.0": DEVICE, "layers.7": 2}, train=True)
    assert_trains_alike(model, resident)
    model = Tuned()
    model.layers[7].adapter[0].weight = model.layers[0].adapter[0].weight
    with pytest.raises(ValueError, match="tied across devices"):
        ferry.dispatch(model, {"": DEVICE, "layers.7": 2}, train=True)


def test_trainable_weights_from_a_checkpoint_keep_what_they_learned():
    resident = Tuned()
    model = ferry.offload(
        on_meta(Tuned), DEVICE, budget=BUDGET, checkpoint=copy.deepcopy(resident.state_dict()), train=True
    )
    assert_trains_alike(model, resident.to(DEVICE))
    learned = ferry.restore(model).layers[0].adapter[0].weight
    assert learned.requires_grad and torch.equal(learned, resident.layers[0].adapter[0].weight.cpu())


@pytest.mark.parametrize("frozen_weights", ["real", "on meta"])
def test_a_model_that_trained_from_a_checkpoint_keeps_its_statistics(frozen_weights):
    def build():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.BatchNorm1d(WIDTH))

    resident, model = build(), build()
    if frozen_weights == "on meta":
        model[0].to("meta")
    ferry.offload(model, DEVICE, checkpoint=copy.deepcopy(resident.state_dict()), train=True)
    assert_trains_alike(model, resident.to(DEVICE))
    ferry.restore(model)
    kept = slice(1 if frozen_weights == "on meta" else 0, None)
    torch.testing.assert_close(model[kept].state_dict(), resident.cpu()[kept].state_dict())
    assert model[0].weight.is_meta == (frozen_weights == "on meta")


def test_trainable_weights_past_the_budget_say_how_much_is_needed():
    with pytest.raises(ValueError, match=r"at least 137,216 are needed: 137,216 for parameters that are trainable"):
        pair(Tuned().requires_grad_())
    with pytest.raises(ValueError, match=r"at least 20,480 are needed: 4,096 .* and 16,384 for the block 'layers.0'"):
        pair(Tuned(), budget=BLOCK)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_backward_that_raises_leaks_nothing_and_the_next_step_is_right(error):
    def fail(_):
        raise error

    model, resident = pair(Tuned())
    assert_trains_alike(model, resident)
    before = allocated()
    hook = model.layers[4].register_forward_hook(lambda module, args, output: output.register_hook(fail) and None)
    with hook, pytest.raises(error):
        model(sample()).sum().backward()
    assert_trains_alike(model, resident)
    assert allocated() == before
