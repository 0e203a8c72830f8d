"""An offloaded model gives a resident one's results, whichever library's kernels read its weights.

Only a GPU has those libraries, and there each test also checks that its kernel ran. Elsewhere torch computes the same
layers in its plain way.
"""

import contextlib
import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import torchferry as ferry

BLOCKS, WIDTH = 6, 128
TOKENS = (2, 64, WIDTH)

both_modes = pytest.mark.parametrize("train", [False, True], ids=["inference", "training"])


class Block(nn.Module):
    """A frozen layer, and a gain that trains."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x + self.gain * self.layer(x).tanh()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Attention(nn.Module):
    """Its keys and values are weights, so that the fused kernel itself reads a streamed block's memory."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.keys, self.values = (nn.Parameter(torch.randn(2, 2, 64, WIDTH // 2)) for _ in range(2))

    def forward(self, x):
        query = self.query(x).unflatten(-1, (2, -1)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(query, self.keys, self.values).transpose(1, 2).flatten(2)


def stack(make_layer):
    return nn.Sequential(*(Block(make_layer()) for _ in range(BLOCKS)))


def results(model, x, train):
    """The output and, in training, the gradients of the input and of each gain. A layer's statistics come last."""
    x = x.detach().requires_grad_(train)
    with torch.set_grad_enabled(train):
        output = model(x)
    trained = [parameter for name, parameter in model.named_parameters() if name.endswith("gain")]
    gradients = torch.autograd.grad(output.float().square().sum() / 64, [x, *trained]) if train else []
    statistics = [value for name, value in model.state_dict().items() if "running_" in name]
    return [tensor.detach().float().to("cpu", copy=True) for tensor in (output, *gradients, *statistics)]


@pytest.fixture
def compare(machine, device):
    """Compares an offloaded `model` with a resident copy. On a GPU, an event's name must start with `kernel`."""

    def compare(model, x, train, kernel, prepare=lambda model: model):
        model = model if train else model.requires_grad_(False).eval()
        x, resident = x.to(device), copy.deepcopy(model).to(device)
        block_bytes = sum(parameter.nbytes for parameter in model[0].parameters())
        offloaded = prepare(ferry.offload(model, device, budget=3 * block_bytes, train=train))
        for is_warm in (False, True, True):
            expected, before = results(resident, x, train), ferry.stats().bytes
            is_profiled = is_warm and machine.backend.is_real and kernel
            with profile(activities=[ProfilerActivity.CPU]) if is_profiled else contextlib.nullcontext() as profiled:
                got = results(offloaded, x, train)
            assert ferry.stats().bytes - before >= 2 * block_bytes, "the blocks were not streamed"
            for one, other in zip(got, expected, strict=True):
                assert (one - other).norm() <= 0.01 * other.norm()
            if is_profiled:
                names = {event.name for event in profiled.events()}
                assert any(name.startswith(kernel) for name in names), f"{kernel} is not among {sorted(names)}"
        ferry.restore(model)

    return compare


@both_modes
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_cudnn_convolutions_and_batch_norm(compare, train, memory_format):
    model = stack(lambda: nn.Sequential(nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64)))
    x = torch.randn(2, 64, 8, 8).contiguous(memory_format=memory_format)
    compare(model.to(memory_format=memory_format), x, train, "aten::cudnn_convolution")


@both_modes
def test_cudnn_recurrent_layers(compare, train):
    compare(stack(partial(Recurrent, WIDTH, WIDTH)), torch.randn(4, 2, WIDTH), train, "aten::_cudnn_rnn")


FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@both_modes
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.only_on("gpu")) for name in FUSED] + ["math"])
def test_attention(compare, train, name):
    kernel = f"aten::_scaled_dot_product_{name}_attention" if name in FUSED else None
    with sdpa_kernel(FUSED.get(name, SDPBackend.MATH)):
        compare(stack(Attention).half(), torch.randn(TOKENS).half(), train, kernel)


def test_the_fused_transformer_layer(compare):
    model = stack(partial(nn.TransformerEncoderLayer, WIDTH, 2, WIDTH, batch_first=True))
    compare(model, torch.randn(TOKENS), train=False, kernel="aten::_transformer_encoder_layer_fwd")


@both_modes
@pytest.mark.only_on("gpu")
def test_a_triton_kernel(compare, train):
    from triton_scale import Scale

    compare(stack(partial(Scale, *TOKENS)), torch.randn(TOKENS), train, kernel=None)


def compile_each_block(model, backend):
    for block in model:
        block.compile(backend=backend)
    return model


@both_modes
@pytest.mark.parametrize("compiled", [compile_each_block, torch.compile], ids=["blocks", "whole"])
def test_compiled_code(machine, compare, train, compiled):
    torch.compiler.reset()
    backend = "inductor" if machine.backend.is_real else "aot_eager"
    model = stack(lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()))
    compare(model, torch.randn(TOKENS), train, "triton_", partial(compiled, backend=backend))
