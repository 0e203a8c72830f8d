"""A call of a layer of experts moves only those that it routes to and that are not on the device."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import MODULE
from offload_models import DEVICE, allocated, counted
from torch import nn

import torchferry as ferry
from torchferry.sim._testing import Fault, busy, failing

transformers = pytest.importorskip("transformers")
moe = pytest.importorskip("transformers.integrations.moe")

WIDTH, EXPERTS, LAYERS = 32, 16, 4
EXPERT = 4 * (2 * WIDTH * WIDTH + 2 * 64)  # bytes, with its biases as they lie in a slot
LAYER = EXPERTS * EXPERT


@moe.use_experts_implementation(has_gate=False, has_bias=True)
class Stacked(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = EXPERTS, torch.tanh
        self.up_proj, self.down_proj = (nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 6) for _ in range(2))
        self.up_proj_bias, self.down_proj_bias = (nn.Parameter(torch.randn(EXPERTS, WIDTH)) for _ in range(2))

    def forward(self, x, ids, weights):
        result = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, places = torch.where(ids == expert)
            inner = self.act_fn(nn.functional.linear(x[tokens], self.up_proj[expert], self.up_proj_bias[expert]))
            outer = nn.functional.linear(inner, self.down_proj[expert], self.down_proj_bias[expert])
            result = result.index_add(0, tokens, (outer * weights[tokens, places, None]).to(x.dtype))
        return result


class Listed(nn.ModuleList):
    """Calls each expert, even one that has no tokens."""

    def __init__(self, config):
        linear = lambda: nn.Linear(WIDTH, WIDTH)  # noqa: E731
        super().__init__(nn.Sequential(linear(), nn.Tanh(), linear()) for _ in range(EXPERTS))

    def forward(self, x, ids, weights):
        result = torch.zeros_like(x)
        for number, expert in enumerate(self):
            tokens, places = torch.where(ids == number)
            result = result.index_add(0, tokens, (expert(x[tokens]) * weights[tokens, places, None]).to(x.dtype))
        return result


class MixedLayer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), experts

    def forward(self, x, ids):
        return x + self.experts(x, ids, self.router(x).softmax(-1))


class Mixture(nn.Module):
    """Its caller chooses the experts, which are the same in each layer."""

    def __init__(self, kind=Stacked, kernel="eager"):
        super().__init__()
        config = transformers.PreTrainedConfig()
        config._experts_implementation = kernel
        self.layers = nn.ModuleList(MixedLayer(kind(config)) for _ in range(LAYERS))
        self.requires_grad_(False)

    def forward(self, x, ids):
        for layer in self.layers:
            x = layer(x, ids)
        return x


def pair(layers=3.0, device=DEVICE, kind=Stacked, kernel="eager", on_disk=False, **options):
    """An offloaded model with room for so many layers of experts, and a resident one."""
    model = Mixture(kind, kernel)
    resident = copy.deepcopy(model).to(device)
    checkpoint = copy.deepcopy(model.state_dict()) if on_disk else None
    return ferry.offload(model, device, budget=int(layers * LAYER), checkpoint=checkpoint, **options), resident


def inputs(*routes, device=DEVICE):
    return torch.linspace(-1, 1, len(routes) * WIDTH).view(-1, WIDTH).to(device), torch.tensor(routes).to(device)


def many(tokens=160):
    return [random.Random(token).sample(range(EXPERTS), 2) for token in range(tokens)]


def experts_moved(model, *routes):
    """Per layer."""
    given = inputs(*routes)

    def run():
        model(*given)
        MODULE.synchronize(DEVICE)

    return round(counted(run)["bytes"] / LAYERS / EXPERT)


def assert_same(models, *routes, device=DEVICE, **tolerance):
    torch.testing.assert_close(*(model(*inputs(*routes, device=device)).cpu() for model in models), **tolerance)


@pytest.mark.parametrize("layers", [0.5, 3.0])
@pytest.mark.parametrize("kept", [list(range(6)), [*range(EXPERTS), 0, 1], slice(8, None), slice(None, None, 2)])
def test_experts_may_be_removed_or_added(layers, kept):
    models = pair(layers)
    for layer in (layer for model in models for layer in model.layers):
        for weight in layer.experts.parameters():
            weight.data = weight.data[kept]
        layer.experts.num_experts = len(weight)
    assert_same(models, [3, 5], [4, 3])


def with_other_class(experts):
    class Shifted(Stacked):
        def forward(self, x, ids, weights):
            return super().forward(x, ids + 1, weights)

    experts.__class__ = Shifted


def with_wrapped_forward(experts):
    own = experts.forward
    experts.forward = lambda x, ids, weights: 2 * own(x, ids + 1, weights)


@pytest.mark.parametrize("layers", [0.5, 3.0])
@pytest.mark.parametrize("change", [with_other_class, with_wrapped_forward])
def test_experts_may_get_other_code(layers, change):
    models = pair(layers)
    for model in models:
        change(model.layers[1].experts)
    assert_same(models, [3, 5], [4, 3])


def test_a_list_of_experts_may_hold_a_module_without_weights():
    class WithDropout(Listed):
        def __init__(self, config):
            super().__init__(config)
            self.dropout = nn.Dropout()

        def __iter__(self):
            return iter(list(super().__iter__())[:EXPERTS])

    model, _ = pair(kind=WithDropout, layers=1.3)
    assert [experts_moved(model, route) for route in ([3, 7], [7, 9])] == [2, 1]


@pytest.mark.parametrize("kind", [Stacked, Listed])
def test_a_token_moves_the_experts_that_are_not_in_the_cache(kind):
    model, _ = pair(kind=kind, layers=3.2 if kind is Stacked else 1.3)
    assert [experts_moved(model, route) for route in ([3, 7], [3, 7], [7, 9], [9, 3])] == [2, 0, 1, 0]
    assert "hit rate of the cache of experts is" in repr(model)


def test_a_prompt_does_not_flush_the_cache():
    model, _ = pair(3.2)
    for _ in range(3):
        experts_moved(model, [13, 14])
    for prompt in (many(), many(20)):
        experts_moved(model, *prompt)
    assert experts_moved(model, [13, 14]) == 0


def test_a_long_prompt_loads_whole_layers_ahead_and_never_waits():
    model, _ = pair(3.2, kernel="batched_mm")
    given = inputs(*many())
    for _ in range(2):
        model(*given)
    with busy(DEVICE):
        moved = counted(lambda: model(*given))
    assert moved["host_waits"] == 0 and moved["bytes"] <= 3 * LAYER


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("layers", [0.1, 0.6, 1.2, 3])
@pytest.mark.parametrize(
    ("kind", "kernel"), [(Listed, None), *((Stacked, one) for one in ("eager", "batched_mm", "grouped_mm"))]
)
def test_any_routing_is_right_and_stays_in_budget(kind, kernel, layers, on_disk):
    rng, resident_bytes = random.Random(0), allocated()
    with ferry.sim.check():
        models = pair(layers, kind=kind, kernel=kernel, on_disk=on_disk)
        resident_bytes += sum(-(-one.nbytes // 512) * 512 for one in models[1].parameters())
        exact = {"rtol": 0, "atol": 0} if layers > 1 else {}
        for tokens in (1, 1, 160, 1, 3, 9, 1):
            assert_same(models, *(rng.sample(range(EXPERTS), 2) for _ in range(tokens)), **exact)
    assert allocated() - resident_bytes <= layers * LAYER + 4096


@pytest.mark.parametrize("under_autocast", [False, True])
@pytest.mark.parametrize(("kind", "layers"), [(Stacked, 0.3), (Stacked, 3), (Listed, 0.5)])
def test_gradients_pass_through_routed_experts(kind, layers, under_autocast):
    def slope(model):
        with torch.enable_grad(), torch.autocast(DEVICE.type, torch.bfloat16, under_autocast):
            given = [inputs(*routes) for routes in ([[1, 2]], many(5), many())]
            loss = sum(model(x.requires_grad_(), ids).square().sum() for x, ids in given)
        return [one.cpu() for one in torch.autograd.grad(loss, [x for x, _ in given])]

    with ferry.sim.check():
        got, expected = map(slope, pair(layers, kind=kind, train=True))
    for one, other in zip(got, expected, strict=True):
        assert (one - other).norm() <= (0.02 if under_autocast else 1e-5) * other.norm()


def test_one_layer_that_is_called_again_gets_the_experts_that_its_slot_lacks():
    model, resident = pair(1.2)
    with ferry.sim.check():
        for routes in ([[0, 1]], [[1, 5]], [[5, 0]], many(), [[9, 2]]):
            assert_same([model.layers[2], resident.layers[2]], *routes)
        assert_same([model.layers[1], resident.layers[1]], [3, 4])
        assert torch.equal(model.layers[1].experts.up_proj.sum().cpu(), resident.layers[1].experts.up_proj.sum().cpu())


@pytest.mark.parametrize("change", ["in place", "state dict", "cast"])
def test_the_cache_does_not_outlive_a_change(change):
    models = pair(3.2)
    states = [model.state_dict() for model in models] if change == "state dict" else None
    for _ in range(2):
        assert_same(models, [3, 7])
    for index, model in enumerate(models):
        if states:
            states[index]["layers.1.experts.up_proj"].data[3] = 0
        elif change == "cast":
            model.layers[1].experts.up_proj.data = model.layers[1].experts.up_proj.data.half().float()
        else:
            model.layers[1].experts.up_proj.mul_(2)
    assert_same(models, [3, 7], rtol=0, atol=0)


@pytest.mark.parametrize("layers", [0.5, 3.0])
def test_a_write_to_an_expert_on_disk_counts_from_the_next_forward_even_if_a_later_one_routes_to_it(layers):
    def gradient(model):
        state = model.double().state_dict()
        state["layers.1.experts.up_proj"][13].mul_(2)
        x = torch.ones(4, WIDTH, dtype=torch.double, device=DEVICE, requires_grad=True)
        routes = [[0, 1]] * 4, [[0, 1], [2, 3], [4, 5], [12, 13]]
        with torch.enable_grad():
            return torch.autograd.grad(sum(model(x, inputs(*one)[1]).sum() for one in routes), x)[0].cpu()

    torch.testing.assert_close(*map(gradient, pair(layers, on_disk=True, host_budget=0, train=True)))


def test_a_call_that_got_some_experts_cannot_overwrite_the_others():
    models = pair()
    experts = models[0].layers[0].experts
    experts.act_fn = lambda x: (experts.up_proj.mul_(2), x)[1]
    with pytest.raises(RuntimeError, match="cannot change their weights"):
        models[0](*inputs([1, 2]))
    experts.act_fn = torch.tanh
    assert_same(models, *many())


def test_the_experts_that_a_call_did_not_get_are_finite_even_when_the_slots_are_full():
    outer, inner = (layer.experts for layer in pair(1.2)[0].layers[:2])
    routing, seen = (*inputs([1, 2]), torch.ones(1, 2, device=DEVICE)), []
    outer.act_fn = lambda x: (inner(*routing), x)[1]
    inner.act_fn = lambda x: (seen.append(inner.up_proj.isfinite().all()), x)[1]
    torch.full((LAYER,), torch.nan, device=DEVICE)
    outer(*routing)
    assert torch.stack(seen).all()


def test_an_unknown_kernel_gets_all_experts(monkeypatch):
    def kernel(experts, x, ids, weights):
        return x @ experts.up_proj.sum(0)

    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "own", kernel)
    assert_same(pair(kernel="own"), [1, 2])


def test_a_failed_copy_leaves_nothing_wrong_in_the_cache():
    models, given = pair(3.2), inputs([3, 7])
    for nth in range(1, 12):
        ids = (given[1] + nth) % EXPERTS
        with failing(Fault.COPY, nth) as fired, pytest.raises(RuntimeError):
            models[0](given[0], ids)
        assert fired()
        assert_same(models, [(3 + nth) % EXPERTS, (7 + nth) % EXPERTS])


@pytest.mark.parametrize("layers", [0.4, 3])
def test_threads_with_other_routes_share_the_model(layers):
    models, start = pair(layers), threading.Barrier(3)
    MODULE.synchronize(DEVICE)

    def run(seed):
        rng = random.Random(seed)
        start.wait()
        with torch.no_grad(), MODULE.stream(MODULE.Stream(DEVICE)):
            for _ in range(8):
                assert_same(models, rng.sample(range(EXPERTS), 2))

    with ferry.sim.check(), ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))


def test_the_cpu_reads_only_the_routed_experts_from_a_file(tmp_path):
    model = Mixture()
    resident = copy.deepcopy(model)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    ferry.offload(model, "cpu", checkpoint=tmp_path / "weights.pt")
    with open("/proc/self/io") as counts:
        before = int(counts.readline().split()[1])
        assert_same([model, resident], [1, 2], device="cpu")
        counts.seek(0)
        assert int(counts.readline().split()[1]) - before < LAYERS * LAYER / 4
    assert_same([model, resident], *many(), device="cpu")


@pytest.mark.filterwarnings("ignore:An offloaded model is compiled block by block")
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_block_gets_all_its_experts_and_a_compiled_model_routes(whole):
    torch.compiler.reset()
    models = pair(2.1, kernel="batched_mm")
    for module in [models[0]] if whole else models[0].layers:
        module.compile(backend="eager", fullgraph=not whole)
    assert_same(models, [1, 2])
    assert experts_moved(models[0], [3, 4]) == 2 if whole else experts_moved(models[0], [3, 4]) > EXPERTS // 2


class ScalesOnce(nn.Linear):
    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = self.weight.abs().amax(1)
        return super().forward(x) * self.scale


class ReadsAnAddress(nn.Linear):
    def forward(self, x):
        assert self.weight.data_ptr()
        return super().forward(x)


@pytest.mark.parametrize("expert", [ScalesOnce, ReadsAnAddress])
def test_an_expert_without_tokens_still_sees_its_own_weights(expert):
    def listed(config):
        experts = Listed(config)
        for number in range(EXPERTS):
            experts[number] = expert(WIDTH, WIDTH)
        return experts

    models = pair(1.2, kind=listed)
    for first in range(0, 6, 2):
        assert_same(models, [first, first + 1])


def test_a_parametrization_that_is_added_later_sees_all_experts():
    class Normalized(nn.Module):
        def forward(self, weight):
            return weight / weight.norm()

    models = pair()
    for layer in (layer for model in models for layer in model.layers):
        nn.utils.parametrize.register_parametrization(layer.experts, "up_proj", Normalized())
    assert_same(models, [1, 2])


@torch.enable_grad()
def test_a_backward_through_pieces_notices_a_change():
    model, _ = pair(0.3, train=True)
    x, ids = inputs([1, 2])
    loss = model(x.requires_grad_(), ids).sum()
    model.layers[1].experts.up_proj.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
