"""Models and operators give on cuda what they give on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from torchferry import sim

pytestmark = pytest.mark.cuda


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        x = self.project(x)
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


MODELS = {
    "convolution": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), (2, 3, 8, 8)),
    "depthwise": (lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 2, 2)), (2, 4, 6, 6)),
    "norms": (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.RMSNorm(6), nn.LayerNorm(6), nn.Linear(6, 2)), (2, 4, 6)),
    "lstm": (lambda: nn.LSTM(4, 4, 2, bidirectional=True), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 4), (3, 2, 4)),
    "attention": (Attention, (2, 2, 4, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (3, 2, 8)),
}


def forward_and_gradients(model, x):
    output = model(x)
    output = output[0] if isinstance(output, tuple) else output
    output.square().mean().backward()
    return [output.detach().cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_the_cpu_even_if_the_program_asks_for_cudnn(name):
    torch.backends.cudnn.enabled = True
    make, shape = MODELS[name]
    model, x = make(), torch.randn(shape)
    assert_close(forward_and_gradients(copy.deepcopy(model).cuda(1), x.cuda(1)), forward_and_gradients(model, x))


def test_data_parallel_needs_no_nccl():
    model, x = nn.Linear(4, 4), torch.randn(6, 4)
    spread = nn.DataParallel(copy.deepcopy(model).cuda(), device_ids=[0, 1])
    assert_close(forward_and_gradients(spread, x.cuda()), forward_and_gradients(model, x))


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_autocast_takes_softmax_from_half_to_float(function):
    x = torch.randn(3, 4).half().requires_grad_()
    with torch.autocast("cuda"):
        y = function(x.cuda(), 1)
    expected = function(x.float(), 1)
    assert_close(y.cpu(), expected)
    assert_close(torch.autograd.grad(y[:, 0].sum(), x), torch.autograd.grad(expected[:, 0].sum(), x))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_products_match_the_cpu(layout):
    matrix, x = torch.randn(4, 4).relu(), torch.randn(4, 3)
    sparse = matrix.cuda().to_sparse(layout=layout)
    assert_close((sparse @ x.cuda()).cpu(), matrix @ x)
    assert_close(sparse.add_(sparse.clone()).to_dense().cpu(), matrix * 2)


def test_sparse_gradients_train():
    reference, rows = nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 3])
    model = copy.deepcopy(reference).cuda()
    for one in (model, reference):
        for _ in range(2):
            one(rows.to(one.weight.device)).square().sum().backward()
        torch.optim.SparseAdam(one.parameters()).step()
    assert_close(model.weight.cpu(), reference.weight)


def test_a_number_does_not_widen_a_tensor():
    assert (torch.ones((), dtype=torch.half, device="cuda") * 2.5).dtype == torch.half


def test_lists_of_tensors_may_span_devices():
    tensors = [torch.ones(2, device=f"cuda:{index}") for index in range(2)]
    torch._foreach_mul_(tensors, 3)
    assert [tensor.tolist() for tensor in tensors] == [[3, 3]] * 2


def test_random_numbers_follow_cudas_seed_and_offset():
    def draw():
        return torch.cat([torch.rand(4, device="cuda"), functional.dropout(torch.ones(64, device="cuda"))])

    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = draw(), draw()
    torch.cuda.set_rng_state(state)
    assert state.numel() == 16
    assert torch.equal(draw(), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)


def test_an_operator_without_a_cpu_kernel_is_named():
    with pytest.raises(NotImplementedError, match=r"aten::_cudnn_init_dropout_state.*no CPU kernel"):
        torch._cudnn_init_dropout_state(0.5, True, 1, dtype=torch.uint8, device="cuda")


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_gpu_kernel_is_named():
    quantized = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.quint8).cuda()
    with pytest.raises(RuntimeError, match=r"The CUDA kernel void at::native::.* cannot run under --cuda"):
        quantized.dequantize()


def test_a_triton_kernel_is_named():
    triton = pytest.importorskip("triton")

    @triton.jit
    def double_each(x):
        pass

    with pytest.raises(NotImplementedError, match="Triton kernel double_each cannot run under --cuda"):
        double_each[(1,)](torch.ones(1, device="cuda"))


def test_sim_cannot_be_enabled_beside_cuda():
    with pytest.raises(RuntimeError, match="runs under --cuda"):
        sim.enable()
