"""Quantized weights stream, whichever way their class keeps its tensors."""

import copy
import io
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from offload_models import DEVICE, WIDTH, Stack, allocated, assert_agree, counted, sample
from torch import nn

import torchferry as ferry

BLOCK = WIDTH * WIDTH + 4 * WIDTH  # int8 codes, and a scale for each row


def quantize(values):
    scale = values.abs().amax(1, keepdim=True) / 127
    return (values / scale).round().to(torch.int8), scale


class Wrapper(torch.Tensor):
    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)
        self.codes, self.scale = codes, scale
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Wrapper(**parts)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            args[0].codes.copy_(args[1].codes), args[0].scale.copy_(args[1].scale)
            return args[0]
        options = {"device": kwargs["device"]} if kwargs and "device" in kwargs else {}
        return Wrapper(func(args[0].codes, **options), func(args[0].scale, **options))


class Packed(nn.Parameter):
    """Keeps its scale in an attribute's attribute, and is quantized by its first move."""

    state = None

    def __new__(cls, values, requires_grad):
        return torch.Tensor._make_subclass(cls, values, requires_grad)

    def to(self, *args, **kwargs):
        if self.state is None:
            self.data, scale = quantize(self.data)
            self.state = SimpleNamespace(scale=scale)
        self.state.scale = self.state.scale.to(*args, **kwargs)
        moved = Packed(self.data.to(*args, **kwargs), False)
        moved.state = self.state
        return moved

    def __deepcopy__(self, memo):
        result = Packed(self.data.clone(), False)
        result.state = copy.deepcopy(self.state)
        return result


class Quantized(nn.Module):
    is_raw = True

    def __init__(self, kind):
        super().__init__()
        self.kind, values = kind, torch.randn(WIDTH, WIDTH) / 8
        if kind == "wrapper":
            self.weight = nn.Parameter(Wrapper(*quantize(values)), False)
        elif kind == "attribute":
            self.weight = Packed(values, False)
        else:
            for name, part in zip(("codes", "scale"), quantize(values), strict=True):
                self.register_buffer(name, part)

    def forward(self, x):
        if self.kind == "attribute":
            assert isinstance(self.weight, Packed)
            codes, scale = self.weight.data, self.weight.state.scale
        else:
            owner = self.weight if self.kind == "wrapper" else self
            codes, scale = owner.codes, owner.scale
        if self.is_raw:
            assert codes.data_ptr() and scale.data_ptr()  # as a raw kernel needs
        return torch.tanh(x @ codes.t().to(x.dtype) * scale.flatten())


KINDS = pytest.mark.parametrize("kind", ["wrapper", "attribute", "buffers"])


def quantized(kind, slots):
    model = Stack(layer=lambda: Quantized(kind))
    reference = copy.deepcopy(model).to("cpu")
    return ferry.offload(model, DEVICE, budget=slots * BLOCK), reference


@KINDS
@pytest.mark.parametrize(("slots", "streamed"), [(2, 8), (5, 5), (8, 0)])
def test_they_stream_at_their_true_size_and_come_back(kind, slots, streamed):
    before = allocated()
    model, reference = quantized(kind, slots)
    assert_agree(model, reference)
    x = sample().to(DEVICE)
    assert counted(partial(model, x))["bytes"] == streamed * BLOCK
    assert allocated() - before < (slots + 1) * BLOCK
    torch.testing.assert_close(copy.deepcopy(model.layers[3])(x).cpu(), reference.layers[3](x.cpu()))
    assert_agree(ferry.restore(model), reference)
    assert [type(weight) for weight in model.parameters()] == [type(weight) for weight in reference.parameters()]
    del x
    assert allocated() == before


@KINDS
def test_gradients_pass_through_them_within_the_budget(kind):
    model, reference = quantized(kind, 2)
    x, before = sample().requires_grad_(), allocated()
    with torch.enable_grad():
        loss = model(x).sum()
        assert allocated() - before < 4 * WIDTH * WIDTH  # less than one weight as float
        torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(reference(x).sum(), x))


@pytest.mark.parametrize("kind", ["wrapper", "buffers"])
def test_their_state_dict_is_real_and_loads(kind):
    (model, reference), (other, _) = quantized(kind, 2), quantized(kind, 2)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=False))
    assert_agree(other, reference)


def test_a_cast_of_one_is_refused_and_changes_nothing():
    model, reference = quantized("wrapper", 2)
    with pytest.raises(RuntimeError, match="Wrapper in an offloaded model cannot be cast"):
        model.half()
    assert_agree(model.to(DEVICE), reference)


def test_a_class_keeps_its_own_functions():
    class Doubled(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return 2 * result if func is nn.functional.linear else result

    model = Stack()
    weights = [Doubled(layer.linear.weight.data) for layer in model.layers]
    for layer, weight in zip(model.layers, weights, strict=True):
        layer.linear.weight = weight
    x = sample()
    expected = model(x)
    ferry.offload(model, DEVICE, budget=9 * BLOCK)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            torch.testing.assert_close(model(x.requires_grad_()).cpu(), expected)
    ferry.restore(model)
    assert all(layer.linear.weight is weight for layer, weight in zip(model.layers, weights, strict=True))
    assert all(type(weight) is Doubled and weight.is_cpu and weight.requires_grad for weight in weights)


def test_what_cannot_be_taken_apart_stays_resident_and_is_charged():
    model = Stack()
    model.table = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.cfloat).conj())
    with pytest.raises(ValueError, match=r"at least 49,408 .* cannot be streamed, such as 'table'"):
        ferry.offload(model, DEVICE, budget=8 * BLOCK)
    assert ferry.offload(model, DEVICE, budget=16 * BLOCK).table.data_ptr()
    assert ferry.restore(model).table.is_cpu


@pytest.mark.parametrize("kind", ["wrapper", "attribute"])
def test_replacing_them_all_does_not_fill_the_device(kind):
    (model, earlier), (_, reference) = quantized(kind, 2), quantized(kind, 2)
    before, kept = allocated(), model.layers[0].weight
    for layer, other in zip(model.layers, reference.layers, strict=True):
        layer.weight, layer.is_raw = copy.deepcopy(other).to(DEVICE).weight, False
    assert allocated() == before
    assert f"{8 * BLOCK / 2**20:.2f} MiB in pageable memory" in repr(model)
    with torch.enable_grad():
        assert_agree(model, reference, sample().requires_grad_())
        model.layers[0].weight, reference.layers[0] = kept, earlier.layers[0]
        assert_agree(model, reference, sample().requires_grad_())
    assert_agree(ferry.restore(model), reference)
