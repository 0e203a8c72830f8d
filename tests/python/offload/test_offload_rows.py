"""A lookup moves only its rows, and a matrix that exceeds the slots runs in pieces."""

import copy

import pytest
import torch
from helpers import MODULE
from offload_models import BLOCK, DEVICE, WIDTH, Stack, allocated, counted
from torch import nn

import torchferry as ferry

ROWS = 4000
TABLE = 4 * ROWS * WIDTH  # bytes
BUDGET = 6 * BLOCK


class Language(Stack):
    def __init__(self, tied=False):
        super().__init__(4)
        self.table, self.head = nn.Embedding(ROWS, WIDTH, padding_idx=0), nn.Linear(WIDTH, ROWS)
        if tied:
            self.head.weight = self.table.weight
        self.requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, ids):
        return self.head(super().forward(self.table(ids) * self.gain)[:, -2:])


def pair(model, device=DEVICE, **options):
    return copy.deepcopy(model).to(device), ferry.offload(model, device, **{"budget": BUDGET, "train": True} | options)


def ids(batch=1):
    return torch.randint(ROWS, (batch, 5), generator=torch.Generator().manual_seed(batch))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tied", [False, True])
def test_neither_the_table_nor_the_head_need_fit(tied, mode):
    resident, model = pair(Language(tied))
    with ferry.sim.check(), mode():
        for batch in (1, 3):
            torch.testing.assert_close(model(ids(batch)).cpu(), resident(ids(batch).to(DEVICE)).cpu())
        before = allocated()
        MODULE.reset_peak_memory_stats(DEVICE)
        assert counted(lambda: model(ids(3)))["bytes"] < TABLE + 6 * BLOCK
    assert MODULE.max_memory_allocated(DEVICE) - before < TABLE // 4


@pytest.mark.parametrize("under_autocast", [False, True])
def test_the_backward_of_the_head_runs_in_pieces_too(under_autocast):
    def slope(model):
        with torch.enable_grad(), torch.autocast(DEVICE.type, torch.bfloat16, under_autocast):
            loss = model(ids().to(DEVICE)).float().square().mean()
        return torch.autograd.grad(loss, model.gain)[0].cpu()

    resident, model = pair(Language(tied=True))
    expected, before = slope(resident), allocated()
    MODULE.reset_peak_memory_stats(DEVICE)
    with ferry.sim.check():
        assert (slope(model) - expected).norm() <= (0.03 if under_autocast else 1e-5) * expected.norm()
    assert MODULE.max_memory_allocated(DEVICE) - before < TABLE // 3


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_rows_and_pieces_come_from_a_file(tmp_path, saved_as, device):
    saved = Language().to(saved_as)
    torch.save(saved.state_dict(), tmp_path / "weights.pt")
    resident, model = pair(saved.float(), device, checkpoint=tmp_path / "weights.pt")
    torch.testing.assert_close(model(ids()).cpu(), resident(ids().to(device)).cpu())


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_bag_moves_its_rows_and_keeps_its_padding(mode):
    resident, model = pair(nn.EmbeddingBag(ROWS, WIDTH, mode=mode, padding_idx=900).requires_grad_(False))
    for bags in ([[7, 900, 3], [3, 3, 2000]], [[1, 2, 3]]):
        bags = torch.tensor(bags).to(DEVICE)
        torch.testing.assert_close(model(bags).cpu(), resident(bags).cpu())
        assert counted(lambda bags=bags: model(bags))["bytes"] < TABLE // 100


def test_a_row_that_the_table_lacks_is_an_error_and_a_change_counts(small_slabs):
    resident, model = pair(Language())
    with pytest.raises(IndexError, match=rf"'table.weight' has no row {ROWS}"):
        model(torch.tensor([[1, ROWS]]))
    for one in (resident, model):
        one.table.weight[5] = 1
        one.double()
    every = torch.arange(ROWS - 1).view(1, -1)
    assert torch.equal(model.table(every).cpu(), resident.table(every.to(DEVICE)).cpu())
    torch.testing.assert_close(model(ids()).cpu(), resident(ids().to(DEVICE)).cpu())


def test_any_linear_layer_runs_in_pieces_as_a_last_resort():
    resident, model = pair(Stack(2, lambda: nn.Linear(WIDTH, WIDTH)).requires_grad_(False), budget=BLOCK // 4)
    x = torch.randn(3, WIDTH).to(DEVICE)
    torch.testing.assert_close(model(x).cpu(), resident(x).cpu())
    with pytest.raises(ValueError, match=r"at least .* for a piece of the block|a piece of the block .* alone needs"):
        ferry.offload(model, DEVICE, budget=100)


def test_a_matrix_that_fits_only_without_its_bias_runs_in_pieces():
    resident, model = pair(Stack(2, lambda: nn.Linear(WIDTH, WIDTH)).requires_grad_(False), budget=BLOCK - 8)
    x, before = torch.randn(1, WIDTH).to(DEVICE), allocated()
    MODULE.reset_peak_memory_stats(DEVICE)
    torch.testing.assert_close(model(x).cpu(), resident(x).cpu())
    assert MODULE.max_memory_allocated(DEVICE) - before < BLOCK / 2


@pytest.mark.filterwarnings("ignore:An offloaded model is compiled block by block")
def test_a_compiled_model_may_have_both():
    torch.compiler.reset()
    resident, model = pair(Language(tied=True))
    model.compile(backend="aot_eager")
    torch.testing.assert_close(model(ids()).cpu(), resident(ids().to(DEVICE)).cpu())
    assert counted(lambda: model(ids()))["bytes"] < TABLE + 6 * BLOCK


def test_a_product_in_pieces_refuses_shapes_that_do_not_fit():
    model = ferry.offload(Language().requires_grad_(False), DEVICE, budget=BUDGET)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, ROWS + 1, device=DEVICE) @ model.head.weight
