"""Models that do unusual things with their weights still compute with the right ones."""

import copy
import warnings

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
from torch.utils._pytree import tree_leaves

import torchferry as ferry


class ReadsItsChildren(Stack):
    def forward(self, x):
        for layer in self.layers:
            weight, bias = layer.linear.weight, layer.linear.bias
            halves = weight.to(x.device).reshape(WIDTH, -1).t().chunk(2)
            x = torch.tanh(nn.functional.linear(x, weight, bias) + x @ torch.cat(halves) + weight.data[3])
        return x


class KeepsViews(Layer):
    def forward(self, x):
        self.kept = getattr(self, "kept", self.linear.weight.t())
        return x @ self.kept


class ReturnsViews(Stack):
    class Table(Layer):
        def forward(self, x):
            return self.linear.weight[:2], {"deep": [self.linear.bias]}

    def __init__(self):
        super().__init__(layer=self.Table)

    def forward(self, x):
        views = [layer(x) for layer in self.layers]
        return x + sum(rows * rest["deep"][0] for rows, rest in views)


class CallsOthers(Layer):
    def forward(self, x, depth=2):
        if depth:
            x = self.others[0](self(x, depth - 1), 0)
        return super().forward(x)


def reentrant():
    model = Stack(layer=CallsOthers)
    for index, layer in enumerate(model.layers):
        layer.others = [model.layers[index - 3]]
    return model


class WritesItself(Layer):
    def forward(self, x):
        self.linear.weight.data.mul_(0.5)
        return super().forward(x)


class Recurrent(nn.RNN):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x)[0]


class LooseParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH).t() / 8 for _ in range(8))
        self.empty = nn.Parameter(torch.empty(0))
        self.in_a_plain_list = list(self.weights)

    def forward(self, x):
        for weight in self.in_a_plain_list:
            x = x @ weight
        return x


class Experts(Stack):
    def __init__(self):
        super().__init__(4)
        self.router = nn.Linear(WIDTH, 4)

    def forward(self, x):
        choices = self.router(x).argmax(-1).tolist()
        return torch.stack([self.layers[choice](row) for choice, row in zip(choices, x, strict=True)])


def parametrized():
    return nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)) for _ in range(8)))


def attention():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (ReadsItsChildren, {}),
        (lambda: Stack(layer=KeepsViews), {}),
        (ReturnsViews, {}),
        (reentrant, {"slots": 1}),
        (lambda: Stack(layer=Recurrent), {"slots": 4}),
        (LooseParameters, {}),
        (lambda: Stack(3, Experts), {}),
        (lambda: Stack(3, Experts), {"slots": 9}),
        (parametrized, {}),
        (attention, {"slots": 5}),
        (attention, {"slots": 5, "blocks": [nn.Linear, nn.MultiheadAttention]}),
    ],
)
def test_the_result_is_the_cpus(build, options, mode):
    model, reference = offloaded(build().eval(), **options)
    with mode():
        assert_agree(model, reference, runs=3)


@pytest.mark.parametrize("build", [ReadsItsChildren, ReturnsViews, reentrant, lambda: Stack(layer=Recurrent)])
def test_no_weight_stays_behind_on_the_device(build):
    model, reference = offloaded(build(), 4)
    before = allocated()
    assert_agree(model, reference)
    assert allocated() == before


def test_an_output_that_is_a_view_is_a_clone_of_that_part():
    model, reference = offloaded(ReturnsViews())
    rows = model.layers[0](sample())[0]
    model(sample())
    assert rows.untyped_storage().nbytes() == rows.nbytes
    assert torch.equal(rows.cpu(), reference.layers[0].linear.weight[:2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_block_may_change_its_own_weights(mode):
    model, reference = offloaded(Stack(layer=WritesItself))
    with mode():
        for _ in range(3):
            assert_agree(model, reference, runs=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[0].linear.weight.mul_(2),
        lambda model: model.layers[0].linear.weight.data[3:5].zero_(),
        lambda model: nn.init.eye_(model.layers[1].linear.weight),
        lambda model: setattr(model.layers[0].linear.bias, "data", model.layers[5].linear.bias.clone()),
        lambda model: [tensor.neg_() for tensor in model.state_dict().values()],
        lambda model: model.load_state_dict({name: -tensor for name, tensor in model.state_dict().items()}),
    ],
)
def test_a_change_from_outside_counts(change, small_slabs):
    model, reference = offloaded(Stack(), 3)
    assert_agree(model, reference)
    change(model), change(reference)
    assert_agree(model, reference)
    torch.testing.assert_close(ferry.restore(model).state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("save", [lambda model: [p.data for p in model.parameters()], lambda model: model.state_dict()])
def test_what_was_saved_keeps_its_values_when_data_is_set(save):
    model, reference = offloaded(Stack())
    saved = save(model)
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    x = sample()
    assert torch.equal(model(x).cpu(), x)
    for parameter, values in zip(model.parameters(), tree_leaves(saved), strict=True):
        parameter.data = values if values.device == DEVICE else values.to(DEVICE)
    assert_agree(model, reference)


def test_torch_may_swap_two_weights():
    model, reference = offloaded(Stack())
    for one in (model, reference):
        torch.utils.swap_tensors(one.layers[0].linear.weight, one.layers[5].linear.weight)
    assert_agree(model, reference)
    assert_agree(ferry.restore(model), reference)


def test_data_can_be_exchanged_added_to_and_outlived():
    def change(model):
        first, second = (layer.linear.weight for layer in model.layers[:2])
        old = first.data
        first.data, second.data = second.data, first.data
        first.data += 1
        row = second.data[0]
        row.data = torch.ones_like(row)
        return old.T @ first + row

    model, reference = offloaded(Stack())
    torch.testing.assert_close(change(model).cpu(), change(reference))
    assert_agree(model, reference)


def test_a_block_may_set_its_data_aside_and_tie_its_weights_again():
    class Rounds(Layer):
        def __init__(self):
            super().__init__()
            self.twin = nn.Linear(WIDTH, WIDTH, bias=False)
            self.twin.weight = self.linear.weight

        def forward(self, x):
            self.twin.weight = self.linear.weight
            exact = self.linear.weight.data
            self.linear.weight.data = exact.round(decimals=1)
            x = super().forward(x)
            self.linear.weight.data = exact
            return self.twin(x)

    model, reference = offloaded(Stack(layer=Rounds))
    assert_agree(model, reference)
    assert all(layer.twin.weight is layer.linear.weight for layer in ferry.restore(model).layers)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_a_parameter_made_from_a_view_survives_restore():
    model, reference = offloaded(Stack())
    for linear in (model.layers[2].linear, reference.layers[2].linear):
        linear.weight = nn.Parameter(linear.weight.data.T)
    assert_agree(ferry.restore(model), reference)


def test_memory_that_does_not_exist_is_an_error_and_no_crash():
    model, _ = offloaded(Stack())
    with pytest.raises(RuntimeError, match="no memory outside"):
        model.layers[0].linear.weight.data_ptr()


def test_autocast_serves_no_stale_cast():
    model, reference = offloaded(Stack())
    x = sample()
    with torch.autocast("cpu", torch.bfloat16):
        expected = reference(x)
    with torch.autocast(TYPE, torch.bfloat16), torch.enable_grad():
        for _ in range(2):
            torch.testing.assert_close(model(x).cpu(), expected)


def test_hooks_and_keyword_arguments_see_the_real_weights():
    model, seen = Stack(), []
    model.layers[2].register_forward_pre_hook(lambda layer, args: seen.append(layer.linear.weight.sum().item()))
    model.layers[2].linear.register_forward_hook(lambda linear, args, output: output + linear.bias)
    model, reference = offloaded(model)
    assert_agree(model, reference, runs=1)
    assert seen[0] == seen[1]
    assert_agree(model.layers[4], reference.layers[4], scale=torch.full((WIDTH,), 2.0))


@pytest.mark.parametrize("source", ["host", "disk"])
@pytest.mark.parametrize(
    "dtypes",
    [[torch.float64], [torch.float64, torch.float32], [torch.bfloat16, torch.float32], [torch.half, torch.bfloat16]],
)
def test_a_cast_gives_what_it_gives_a_plain_model(source, dtypes):
    reference = Stack()
    if source == "host":
        model = offloaded(copy.deepcopy(reference), 3)[0]
    else:
        model = ferry.offload(
            on_meta(Stack), DEVICE, budget=3 * BLOCK, checkpoint=copy.deepcopy(reference.state_dict())
        )
    for dtype in dtypes:
        assert_agree(model.to(dtype), reference.to(dtype), sample().to(dtype))
        assert {weight.dtype for weight in model.parameters()} == {dtype}
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False, rtol=0, atol=0)
    if source == "host":
        for one in (model, reference):
            one.layers[0].linear.weight.mul_(1.001)
        assert_agree(model, reference, sample().to(dtype))
        torch.testing.assert_close(ferry.restore(model).state_dict(), reference.state_dict(), rtol=0, atol=0)


def convolutions():
    return nn.Sequential(*(nn.Conv2d(16, 16, size, groups=groups) for size, groups in [(3, 1), (1, 1), (3, 16)] * 2))


def test_resident_weights_take_a_memory_format():
    model = ferry.offload(convolutions(), DEVICE, budget="1MiB").to(memory_format=torch.channels_last)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_streamed_weights_warn_that_they_keep_their_memory_format():
    model, reference = offloaded(convolutions(), budget=20 << 10)
    with pytest.warns(UserWarning, match="keep their memory format") as caught:
        model.to(dtype=torch.float64, memory_format=torch.channels_last)
    assert [warning.filename for warning in caught] == [__file__]
    assert_agree(model, reference.double(), torch.randn(2, 16, 12, 12, dtype=torch.float64))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_asking_for_the_memory_format_that_the_weights_have_gives_no_warning(memory_format):
    model = ferry.offload(convolutions().to(memory_format=memory_format), DEVICE, budget=20 << 10)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert model.to(memory_format=memory_format).half()[0].weight.is_contiguous(memory_format=memory_format)


def test_a_block_that_casts_itself_up_and_down_writes_nothing_back():
    class Upcasts(Layer):
        def forward(self, x):
            x = super(Upcasts, self.float()).forward(x)
            self.to(torch.float8_e4m3fn)
            return x

    model, reference = offloaded(Stack(layer=Upcasts).to(torch.float8_e4m3fn), budget=BLOCK // 2 + 512)
    assert_agree(model, reference)
    x = sample().to(DEVICE)
    moved = counted(lambda: model(x))
    assert (moved["h2d"], moved["d2h"], moved["host_waits"]) == (8, 0, 0)


def test_a_block_may_give_its_weights_another_dtype_for_good():
    class Adapts(Layer):
        def forward(self, x):
            for weight in self.parameters():
                weight.data = weight.data.to(x.dtype)
            return super().forward(x)

    model, reference = offloaded(Stack(layer=Adapts))
    for dtype in (torch.float64, torch.bfloat16, torch.float32):
        assert_agree(model, reference, sample().to(dtype))
        assert {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.parametrize(
    "change", [nn.Module.half, lambda model: model.double().requires_grad_(False).layers[0].linear.weight.zero_()]
)
@pytest.mark.parametrize(
    "save",
    [lambda model: model.layers[0].linear.weight.data, lambda model: next(iter(model.state_dict().values())).numpy()],
)
def test_what_was_saved_keeps_its_values_through_a_cast(save, change):
    model, reference = offloaded(Stack())
    saved = save(model)
    change(model), change(reference)
    assert_agree(model, reference, sample().to(model.layers[0].linear.weight.dtype))
    torch.manual_seed(0)
    expected = Stack().layers[0].linear.weight
    assert torch.equal(torch.as_tensor(saved).cpu(), expected)
    ferry.restore(model)
    assert isinstance(saved, torch.Tensor) or (saved == expected.numpy()).all()


def test_casting_up_and_down_again_takes_no_memory_for_good():
    model = Stack()
    model.register_buffer("table", torch.rand(100))
    model, x = offloaded(model, 3)[0], sample().to(DEVICE)
    model(x)
    before, moved = allocated(), counted(lambda: model(x))
    model.double().state_dict()
    model.float()(x)
    assert (allocated(), counted(lambda: model(x))["bytes"]) == (before, moved["bytes"])


def test_a_few_small_buffers_stay_resident_whatever_the_budget():
    model = Stack()
    model.layers[2].register_buffer("counts", torch.zeros(4, 4))
    assert offloaded(model, 1)[0].layers[2].counts.data_ptr()


def test_a_changed_weight_is_kept_whether_or_not_the_host_budget_has_room():
    reference = Stack()
    options = {"budget": 2 * BLOCK, "host_budget": BLOCK - 1, "checkpoint": copy.deepcopy(reference.state_dict())}
    model = ferry.offload(on_meta(Stack), DEVICE, **options)
    model.load_state_dict(reference.state_dict())
    for one in (model, reference):
        one.layers[4].linear.weight.copy_(0.25)
        one.layers[5].linear.weight.zero_()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert_agree(model, reference)


def test_a_weight_may_be_resized():
    model, reference = offloaded(Stack())
    for one in (model, reference):
        last = one.layers[7].linear
        for weight in last.parameters():
            weight.data = torch.cat([weight.data, 2 * weight.data])
    x = sample()
    assert_agree(model.layers[7].linear, reference.layers[7].linear, x)
    model.load_state_dict(reference.state_dict())
    assert_agree(model, reference, order=range(7))
    torch.testing.assert_close(ferry.restore(model).state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_a_weight_may_be_replaced_by_calling_its_type():
    models, values = offloaded(Stack()), torch.eye(WIDTH)
    for linear in (model.layers[5].linear for model in models):
        linear.weight = type(linear.weight)(values.to(linear.weight.device), requires_grad=False)
        assert type(linear.weight) is nn.Parameter
    assert_agree(*models)
