"""A write to a state dict reaches the offloaded model, and the other way round, as in torch."""

import copy
import weakref

import pytest
import torch
from offload_models import BLOCK, DEVICE, WIDTH, Stack, assert_agree, counted, offloaded, on_meta, sample
from torch import nn

import torchferry as ferry

KEY = "layers.5.linear.weight"


def outputs_amid_writes_to_its_state_dict(model, fresh, x):
    state = model.state_dict()
    model.load_state_dict(fresh)
    outputs = [model(x)]
    for write in (torch.Tensor.neg_, lambda tensor: tensor.numpy().fill(0.01), lambda tensor: tensor.data.mul_(2)):
        for tensor in state.values():
            write(tensor)
        outputs.append(model(x))
    for tensor in state.values():
        tensor.mul_(3)
    del state, tensor
    return [output.cpu() for output in (*outputs, model(x), model(x))]


def test_a_held_state_dict_stays_the_models_weights(small_slabs):
    (model, reference), fresh, x = offloaded(Stack()), Stack().state_dict(), sample()
    with ferry.sim.check():
        torch.testing.assert_close(
            *(outputs_amid_writes_to_its_state_dict(one, fresh, x) for one in (model, reference))
        )
    assert counted(lambda: model(x))["h2d"] == 1 + 8 + 8 * BLOCK // small_slabs  # straight from the slabs again


def from_disk(reference, device=DEVICE, host_budget=0):
    checkpoint = copy.deepcopy(reference.state_dict())
    return ferry.offload(on_meta(Stack), device, budget=2 * BLOCK, host_budget=host_budget, checkpoint=checkpoint)


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
@pytest.mark.parametrize("host_budget", [0, BLOCK - 1, 3 * BLOCK])
def test_so_it_does_for_weights_on_disk(host_budget, device):
    reference, fresh, x = Stack(), Stack().state_dict(), sample()
    model = from_disk(reference, device, host_budget)
    with ferry.sim.check():
        torch.testing.assert_close(
            *(outputs_amid_writes_to_its_state_dict(one, fresh, x) for one in (model, reference))
        )


def plan_again(model):
    is_offloaded = model.layers[0].linear.weight.device == DEVICE
    return ferry.offload(model, DEVICE, budget=5 * BLOCK) if is_offloaded else model


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "then",
    [
        lambda model: model.layers[2].linear.weight.cpu(),
        lambda model: model.layers[2].linear.weight.sum(),
        lambda model: model.layers[2].linear.weight[3].add_(1).sum(),
        lambda model: model.state_dict()["layers.2.linear.weight"].clone(),
        lambda model: model.bfloat16().layers[2].linear.weight.cpu(),
        lambda model: plan_again(model).layers[2].linear.weight.cpu(),
    ],
)
def test_a_write_to_the_state_dict_of_weights_on_disk_counts_for_whatever_comes_next(then, dtype, is_held):
    reference = Stack()
    models = from_disk(reference).to(dtype), reference.to(dtype)
    models[0](sample().to(dtype))
    states = [model.state_dict() for model in models]
    for state in states:
        state["layers.2.linear.weight"].data.mul_(3)
    del state
    if not is_held:
        states.clear()
    torch.testing.assert_close(*map(then, models), check_device=False)
    assert_agree(*models, sample().to(reference.layers[0].linear.weight.dtype))


def test_an_unchanged_state_dict_of_weights_on_disk_is_freed_with_its_holder():
    class Watched(dict):
        def __getitem__(self, name):
            tensor = super().__getitem__(name).clone()
            alive.append(weakref.ref(tensor.untyped_storage()))
            return tensor

    alive = []
    model = ferry.offload(on_meta(Stack), DEVICE, budget=3 * BLOCK, checkpoint=Watched(Stack().state_dict()))
    alive.clear()
    model.state_dict()
    assert alive
    assert not any(storage() is not None for storage in alive)


def pair(source, build=Stack, **options):
    reference = build().requires_grad_(False)
    checkpoint = {"checkpoint": copy.deepcopy(reference.state_dict()), "host_budget": 0} if source == "disk" else {}
    return ferry.offload(copy.deepcopy(reference), DEVICE, budget=3 * BLOCK, **checkpoint, **options), reference


every_source = pytest.mark.parametrize("source", ["host", "disk"])


@every_source
def test_a_write_in_the_middle_of_a_forward_counts_for_each_later_call(source):
    def negate(values):
        values *= -1

    models = pair(source)
    for model in models:
        values = model.state_dict()[KEY].numpy()
        model.layers[5].register_forward_pre_hook(lambda *_, values=values: negate(values))
    x = sample()
    with ferry.sim.check():
        for _ in range(2):
            torch.testing.assert_close(*(model(x, order=[4, 5, 5, 6, 5]).cpu() for model in models))


@every_source
def test_a_write_between_two_backwards_counts_for_the_second(source):
    def gradients(model, x):
        state, loss = model.state_dict(), model(x).sum()
        first = torch.autograd.grad(loss, x, retain_graph=True)
        for tensor in state.values():
            tensor.data.mul_(2)
        return first, torch.autograd.grad(loss, x)

    x = sample().requires_grad_()
    with torch.enable_grad():
        torch.testing.assert_close(*(gradients(model, x) for model in pair(source, train=True)))


@every_source
def test_a_weight_may_be_given_a_view_of_its_own_state(source):
    models = pair(source)
    states = [model.state_dict() for model in models]
    models[0].layers[5].linear.weight.copy_(states[0][KEY].t())
    models[1].layers[5].linear.weight.copy_(states[1][KEY].t().clone())
    torch.testing.assert_close(states[0][KEY], states[1][KEY])
    assert_agree(*models)


def test_a_write_that_comes_while_an_earlier_one_is_being_stored_is_not_lost():
    class Interfering(dict):
        """The checkpoint is read to see whether a write has changed anything."""

        def __getitem__(self, name):
            if name == KEY and pending:
                pending.pop().add_(1)
            return super().__getitem__(name)

    pending, reference = [], Stack()
    checkpoint = Interfering(copy.deepcopy(reference.state_dict()))
    model = ferry.offload(on_meta(Stack), DEVICE, budget=3 * BLOCK, checkpoint=checkpoint)
    held = model.state_dict()[KEY].copy_(torch.eye(WIDTH))
    pending.append(held)
    model.layers[5].linear.weight.cpu()
    assert not pending
    reference.layers[5].linear.weight.copy_(torch.eye(WIDTH) + 1)
    assert_agree(model, reference)


def test_a_write_before_a_forward_is_not_taken_for_one_during_it():
    class CastsItsChildren(Stack):
        def forward(self, x):
            return x.double() @ self.layers[5].linear.weight.double()

    models, x = pair("disk", CastsItsChildren, train=True), sample().requires_grad_()
    for model in models:
        model.state_dict()[KEY].mul_(2)
    with torch.enable_grad():
        torch.testing.assert_close(*(torch.autograd.grad(model(x).sum(), x) for model in models))


@every_source
def test_a_write_to_one_row_counts_for_a_lookup_and_for_a_product_in_pieces(source):
    def build():
        return nn.Sequential(nn.Embedding(2000, WIDTH), Stack(), nn.Linear(WIDTH, 2000))

    models = pair(source, build)
    states = [model.state_dict() for model in models]
    for row in (3, 1999, 700):
        for state in states:
            state["0.weight"].numpy()[row] += 1
            state["2.weight"].numpy()[row] += 1
        assert_agree(*models, torch.tensor([5, row]), runs=1)
