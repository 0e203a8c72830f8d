"""Operators and copies give on sim what they give on the CPU."""

import io

import pytest
import torch

from torchferry import sim

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "stepped": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "double": lambda x: x.to(torch.complex128),
    "conjugate": lambda x: x.conj().resolve_conj().conj(),
}


@pytest.mark.parametrize(("start", "end"), [("cpu", "sim"), ("sim", "cpu"), ("sim", "sim"), ("sim:0", "sim:1")])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_copies_between_all_layouts(start, end, non_blocking):
    values = torch.randn(3, 4, dtype=torch.complex64)
    for source in (*LAYOUTS.values(), lambda x: x[0], lambda x: x[:1].expand(3, 4), lambda x: x.conj().imag):
        for target in LAYOUTS.values():
            result = target(torch.zeros_like(values, device=end)).copy_(source(values.to(start)), non_blocking)
            assert torch.equal(result.cpu(), target(torch.zeros_like(values)).copy_(source(values)))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x @ x.t() + 2,
        lambda x: x.sort(dim=1, descending=True).indices,
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([2, 0])],
        lambda x: torch.cat([x, x.flip(0)]).unfold(0, 2, 2).clone(),
        lambda x: torch.nonzero(x > 0, out=x.new_empty(0, dtype=torch.long)),
        lambda x: torch.add(x, x, out=x.new_empty(0)),
        lambda x: x.index_put_((torch.tensor([1], device=x.device),), torch.tensor(5.0)),
        lambda x: torch.view_as_real(torch.fft.fft(x)),
        lambda x: torch.linalg.solve(x[:, :3], x),
        lambda x: torch.tril_indices(3, 3, device=x.device),
        lambda x: torch.arange(5, device=x.device),
        lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (2, 2)),
        lambda x: x.half().view(torch.int16),
        lambda x: (x > 0).long().unique(return_counts=True)[1],
    ],
)
def test_an_operator_matches_the_cpu(operation):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    result = operation(x.to("sim:1"))
    assert result.device == torch.device("sim:1")
    assert torch.equal(result.cpu(), operation(x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [torch.nn.functional.mse_loss, torch.nn.functional.smooth_l1_loss])
def test_a_loss_that_resizes_its_own_output_does_not_warn(loss):
    x, y = torch.rand(2, 6, 4)
    assert loss(x.to("sim"), y.to("sim")).item() == loss(x, y).item()


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
def test_mixed_devices_are_refused(other):
    x = torch.ones(2, 2, device="sim:0")
    for operation in (torch.add, torch.mm, lambda a, b: torch.cat([a, b])):
        with pytest.raises(RuntimeError, match="same device"):
            operation(x, torch.ones(2, 2, device=other))


def test_an_operator_that_cannot_run_is_named():
    x = torch.ones(2, 3, device="sim")
    with pytest.raises(NotImplementedError, match="aten::batch_norm_stats"):
        torch.batch_norm_stats(x, 1e-5)
    with pytest.raises(NotImplementedError, match=r"aten::_coalesce on sparse"):
        torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True).to("sim").coalesce()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors_move(layout):
    moved = torch.eye(3).to_sparse(layout=layout).to("sim:1")
    assert (moved.device, moved.layout) == (torch.device("sim:1"), layout)
    assert torch.equal(moved.to("sim:0").cpu().to_dense(), torch.eye(3))
    assert torch.equal(torch.eye(3, device="sim").to_sparse(layout=layout).cpu().to_dense(), torch.eye(3))


def test_random_numbers_come_from_the_devices_own_generator():
    def draw():
        ones = torch.ones(64, device="sim")
        return torch.cat([torch.rand(4, device="sim"), torch.randperm(9, device="sim"), torch.dropout(ones, 0.5, True)])

    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first, second = draw(), draw()
    torch.sim.set_rng_state(state)
    assert torch.equal(draw(), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)
    own = [torch.randn(3, device="sim", generator=torch.Generator("sim").manual_seed(5)) for _ in range(2)]
    assert torch.equal(*own)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(1, device="sim", generator=torch.Generator())


def test_save_and_load():
    x, file = torch.arange(6.0).to("sim:1", non_blocking=True), io.BytesIO()
    torch.save({"x": x, "view": x[2:]}, file)
    for location, device in ((None, "sim:1"), ("cpu", "cpu"), ("sim:0", "sim:0")):
        file.seek(0)
        loaded = torch.load(file, map_location=location)
        assert (loaded["x"].device, loaded["view"].tolist()) == (torch.device(device), [2, 3, 4, 5])


def test_torch_accelerator_means_sim():
    sim.enable(devices=1)
    assert (torch.accelerator.current_accelerator().type, torch.accelerator.device_count()) == ("sim", 4)
    with torch.Stream("sim:2") as stream:
        assert torch.sim.current_stream() == stream
        assert torch.ones(1, device="sim").device.index == 2
    assert torch.sim.current_stream(2) == torch.sim.default_stream(2)
    assert str(torch.ones(1, device="sim")) == "tensor([1.], device='sim:0')"


def test_forward_mode_takes_an_operand_without_a_tangent():
    x, scale = torch.rand(2, 4).to("sim")
    assert torch.equal(torch.func.jvp(lambda x: x * scale, (x,), (torch.ones_like(x),))[1], scale)


@pytest.mark.parametrize("product", [torch.mm, torch.addmm, torch.bmm, torch.baddbmm])
def test_a_product_takes_an_out_dtype_as_on_cuda(product):
    adds = product in (torch.addmm, torch.baddbmm)
    operands = torch.rand(2 + adds, *(() if product in (torch.mm, torch.addmm) else (2,)), 4, 4).bfloat16()
    options = {"alpha": 3} if adds else {}
    expected, out = product(*operands.float(), **options), torch.empty(0, device="sim")
    assert torch.equal(product(*operands.to("sim"), out_dtype=torch.float32, **options).cpu(), expected)
    assert product(*operands.to("sim"), out_dtype=torch.float32, out=out, **options) is out
    assert torch.equal(out.cpu(), expected)
