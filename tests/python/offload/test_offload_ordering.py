"""Orderings that few programs depend on. tests/cpp/core/weight_ordering_test.cpp has those that need no model."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import MODULE, TYPE
from offload_models import DEVICE, WIDTH, Layer, Stack, assert_agree, offloaded, sample

import torchferry as ferry


def test_a_block_that_ends_on_a_side_stream_keeps_its_slot_for_all_of_its_backward():
    class EndsAside(Layer):
        def forward(self, x):
            inner = self.linear(x)
            if inner.device != DEVICE:
                return inner.tanh()
            side = MODULE.Stream(DEVICE)
            side.wait_stream(main)
            with MODULE.stream(side):
                result = inner.tanh()
            main.wait_stream(side)
            return result

    main = MODULE.current_stream(DEVICE)
    model, reference = offloaded(Stack(layer=EndsAside).requires_grad_(False))
    on_host = sample().requires_grad_()
    x = on_host.detach().to(DEVICE).requires_grad_()
    with torch.enable_grad(), ferry.sim.check():
        model(x).sum().backward()
        reference(on_host).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), on_host.grad)


def test_a_cast_from_a_side_stream_lives_as_long_as_its_graph():
    """Freed with its call, it would go back to the side stream's pool while the caller's stream still reads it."""

    class CastsAside(Layer):
        def forward(self, x):
            side.wait_stream(main)
            with MODULE.stream(side):
                weight = self.linear.weight.double()
            main.wait_stream(side)
            return x @ weight

    main, side = MODULE.current_stream(DEVICE), MODULE.Stream(DEVICE)
    layer = offloaded(Stack(layer=CastsAside).requires_grad_(False))[0].layers[3]
    x = sample().to(DEVICE, torch.double).requires_grad_()
    with torch.enable_grad(), ferry.sim.check():
        result = layer(x)
        with MODULE.stream(side):
            torch.zeros(WIDTH, WIDTH, dtype=torch.double, device=DEVICE)
        result.sum().backward()


@pytest.mark.skipif(TYPE != "cuda", reason="only torch's own allocator says which streams have copied from a slab")
def test_a_weight_returns_to_its_slab_after_the_queued_copies_of_its_old_values():
    model, reference = offloaded(Stack())
    stream, key = MODULE.Stream(DEVICE), "layers.5.linear.weight"
    state, old = model.state_dict(), reference.state_dict()[key].clone()
    for one in (model, reference):
        one.layers[5].linear.weight.data = torch.eye(WIDTH, device=one.layers[5].linear.weight.device)
    with MODULE.stream(stream):
        moved = state[key].to(DEVICE, non_blocking=True)
    del state
    gc.collect()
    assert_agree(model, reference)
    stream.synchronize()
    assert torch.equal(moved.cpu(), old)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight, values: weight.zero_().add_(values),
        lambda weight, values: weight.copy_(values),
        lambda weight, values: setattr(weight, "data", values),
    ],
    ids=["in place", "copy", "data"],
)
def test_a_backward_gives_its_block_back_before_a_hook_changes_a_weight(change):
    def hook(weight):
        change(weight, values)
        seen.append(pool.submit(lambda: weight.detach().sum().item()).result())

    model, values, seen = offloaded(Stack())[0].double(), torch.eye(WIDTH).to(DEVICE, torch.double), []
    model.layers[3].linear.weight.requires_grad_().register_post_accumulate_grad_hook(hook)
    with torch.enable_grad(), ThreadPoolExecutor(1) as pool:
        model(sample().double()).sum().backward()
    assert seen == [WIDTH]
