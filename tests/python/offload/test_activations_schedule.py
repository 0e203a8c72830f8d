"""Offloaded activations on the simulator's clock, and short of memory."""

import contextlib
import copy
import gc
import itertools
import signal

import pytest
import torch
from helpers import DEVICE, MODULE, TYPE, allocated, counted, eventually
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchferry as ferry
from torchferry.sim._testing import Fault, busy, failing

SIZE = 1 << 16
BYTES = 4 * SIZE


@pytest.fixture(autouse=True)
def _training(_inference):
    with torch.enable_grad():
        yield


@pytest.fixture
def x():
    return torch.rand(SIZE).to(DEVICE).requires_grad_()


class Work(torch.autograd.Function):
    """A millisecond of compute in each direction."""

    @staticmethod
    def forward(ctx, x):
        ferry.sim.work(1, x.device)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        ferry.sim.work(1, gradient.device)
        return gradient


def step(x, context=None, blocks=6, saves=1):
    with context or contextlib.nullcontext():
        y = x
        for _ in range(blocks):
            y = Work.apply(y + 1)
            for _ in range(saves):
                y = y.sin()
        loss = y.sum()
        del y
    return torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize(("budget", "saves", "idle_ms"), [(None, 1, 0), (None, 4, 1), (0, 1, 12)])
def test_compute_waits_for_copies_only_without_room_for_them(x, budget, saves, idle_ms):
    """The link carries a block's activations in half of its compute time. The default learns from the first blocks."""
    earlier = ferry.sim.configure(bandwidth=2e3 * saves * BYTES, latency=0, operator_cost=0)
    try:
        MODULE.synchronize(DEVICE)
        start = ferry.sim.now()
        step(x, ferry.offload_activations(budget=budget), 12, saves)
        MODULE.synchronize(DEVICE)
    finally:
        ferry.sim.configure(**earlier)
    assert ferry.sim.now() - start == pytest.approx(24 + idle_ms)


def test_steps_reuse_pinned_memory_however_far_the_host_leads(x):
    step(x, ferry.offload_activations(budget=0), blocks=12)
    with busy(DEVICE), counted() as calls:
        for shorter in range(0, 4000, 1000):
            step(x[shorter:], ferry.offload_activations(budget=0), blocks=12)
    assert calls["d2h"] >= 48
    assert calls["pinned_allocs"] == calls["pageable"] == calls["host_waits"] == 0


def test_a_backward_that_creates_a_graph_reuses_pinned_memory_too(x):
    def penalized_step():
        with ferry.offload_activations(budget=0):
            y = x
            for _ in range(60):
                y = (y + 1).sin()
            penalty = torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum()
        torch.autograd.grad(penalty, x)

    penalized_step()
    with busy(DEVICE), counted() as calls:
        for _ in range(3):
            penalized_step()
    assert calls["d2h"] >= 3 * 60 and calls["pinned_allocs"] == 0


@pytest.mark.skipif(TYPE != "cuda", reason="only torch's CUDA allocator has observers")
def test_an_out_of_memory_observer_may_free_a_graph(x):
    before, graphs = allocated(), []
    with ferry.offload_activations(budget=0):
        graphs.append((x + 1).sin().sum())
        y = torch.rand(32 << 20, device=DEVICE, requires_grad=True).add(1).sin()
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: graphs.clear())
    MODULE.synchronize(DEVICE)
    MODULE.empty_cache()
    ferry.sim.set_memory_limit(MODULE.memory_reserved(DEVICE), DEVICE)
    with pytest.raises(torch.OutOfMemoryError):
        y.grad_fn._saved_self  # noqa: B018
    del y
    gc.collect()
    assert not graphs and allocated() == before


@pytest.mark.parametrize("fault", [Fault.COPY, Fault.DEVICE_ALLOCATION], ids=lambda fault: fault.name)
def test_a_failure_at_each_point_is_reported_and_survived(x, fault):
    if TYPE == "cuda" and fault == Fault.DEVICE_ALLOCATION:
        pytest.skip("torch's allocator serves these sizes from a segment that it has")
    expected, before = step(x, blocks=4), allocated()
    for nth in itertools.count(1):
        MODULE.empty_cache()
        with failing(fault, nth) as fired:
            try:
                outcome = step(x, ferry.offload_activations(), blocks=4)
            except RuntimeError as error:
                outcome = error
        if isinstance(outcome, RuntimeError):
            assert fired() and isinstance(outcome, torch.OutOfMemoryError) == (fault == Fault.DEVICE_ALLOCATION)
        else:  # it may do without a block of memory, but not without a copy
            assert not (fired() and fault == Fault.COPY)
            assert_close(outcome, expected)
        del outcome
        assert_close(step(x, ferry.offload_activations(), blocks=4), expected)
        eventually(lambda: allocated() <= before)
        if not fired():
            break
    assert nth > 1


def test_ctrl_c_at_any_moment_leaves_no_hooks_and_no_memory(x):
    expected, before = step(x), allocated()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for tenths_of_ms in range(1, 30):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, tenths_of_ms / 1e4)
                while True:
                    with ferry.offload_activations(budget=0):
                        (x + 1).sin()
    finally:
        signal.signal(signal.SIGALRM, handler)
    with counted() as calls:
        step(x)
    assert calls["d2h"] == 0
    eventually(lambda: allocated() <= before)
    assert_close(step(x, ferry.offload_activations()), expected)


@pytest.mark.parametrize(("budget", "error"), [(-1, ValueError), ("much", ValueError), ([1], TypeError)])
def test_a_bad_budget_is_refused_at_once(budget, error):
    with pytest.raises(error, match="budget"):
        ferry.offload_activations(budget=budget)


@pytest.mark.parametrize(("reentrant", "autocast"), [(None, False), (None, True), (False, False), (True, False)])
def test_streamed_weights_and_offloaded_activations_train_together(reentrant, autocast):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.scale = nn.Linear(64, 64).requires_grad_(False), nn.Parameter(torch.rand(64))

        def layer(self, x):
            return (self.base(x) * self.scale).tanh()

        def forward(self, x):
            return self.layer(x) if reentrant is None else checkpoint(self.layer, x, use_reentrant=reentrant)

    def gradients(model, context):
        with torch.autocast(TYPE, torch.bfloat16, enabled=autocast), context:
            loss = model(x).sum()
        loss.backward()
        return [block.scale.grad for block in model]

    model, x = nn.Sequential(*(Block() for _ in range(6))), torch.rand(1024, 64).to(DEVICE).requires_grad_()
    expected = gradients(copy.deepcopy(model).to(DEVICE), contextlib.nullcontext())
    ferry.offload(model, DEVICE, budget="56KiB", train=True)
    with counted() as calls:
        got = gradients(model, ferry.offload_activations())
    assert_close(got, expected)
    assert calls["d2h"] >= 3 and calls["h2d"] > calls["d2h"]


def test_a_compiled_model_offloads_its_activations_and_not_its_weights():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()).to(DEVICE)
    x = torch.rand(256, 256).to(DEVICE).requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with counted() as calls:
        with ferry.offload_activations(budget=0):
            loss = compiled(x).sum()
        got = torch.autograd.grad(loss, x)
    assert calls["d2h"] == calls["h2d"] == 2
    assert_close(got, torch.autograd.grad(model(x).sum(), x))


@pytest.fixture
def every_warning():
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


def test_the_pool_makes_do_when_pinning_fails_then_grows_and_shrinks(every_warning):
    device = torch.device(TYPE, 3)  # whose pool no other test fills

    def forward(mebibytes, depth):
        y = x = torch.linspace(0, 1, mebibytes << 18).to(device).requires_grad_()
        for _ in range(depth):
            y = (y + 1).sin()
        return y.sum(), x

    def copies(mebibytes, depth):
        with counted() as calls:
            with ferry.offload_activations(budget=0):
                saved = forward(mebibytes, depth)
            got = torch.autograd.grad(*saved)
        assert_close(got, torch.autograd.grad(*forward(mebibytes, depth)))
        return calls["d2h"], calls["pinned_allocs"]

    def allow_pinning(mebibytes):
        MODULE.synchronize(device)
        ferry.sim.set_pinned_limit(0)
        with pytest.raises(RuntimeError):
            torch.empty(1 << 40, dtype=torch.uint8, pin_memory=True)
        if TYPE == "cuda":
            torch._C._host_emptyCache()  # on sim, the failure has emptied the cache
        ferry.sim.set_pinned_limit(ferry.sim.counters()["pinned_bytes"] + (mebibytes << 20))

    allow_pinning(4)
    assert copies(1, 3) == (3, 2)
    with pytest.warns(UserWarning, match="short of pinned memory"):
        assert copies(3, 2) == (2 + 1, 0)  # the first is spread over both slabs, and the second is in ordinary memory

    with ferry.offload_activations(budget=0):
        saved = forward(3, 1)
    with failing(Fault.COPY, 2), pytest.raises(RuntimeError):
        torch.autograd.grad(*saved)
    fresh = [torch.zeros(3 << 18, device=device) for _ in range(6)]  # the first half of the upload must not land here
    MODULE.synchronize(device)
    assert not any(tensor.any() for tensor in fresh)
    del saved

    allow_pinning(4)
    assert [copies(3, 2)[1] for _ in range(2)] == [1, 0]
    held = ferry.sim.counters()["pinned_bytes"]
    for _ in range(34):
        step(torch.ones(SIZE, device=device, requires_grad=True), ferry.offload_activations(budget=0), blocks=1)
    allow_pinning(0)
    assert held - ferry.sim.counters()["pinned_bytes"] == 6 << 20


def assert_gradients_are_plain(forward, x, times=1):
    def gradients(context):
        with context:
            loss = forward(x)
        return [torch.autograd.grad(loss, x, retain_graph=times > 1)[0] for _ in range(times)]

    expected = gradients(contextlib.nullcontext())
    with ferry.sim.check():
        assert_close(gradients(ferry.offload_activations(budget=0)), expected)


def test_another_stream_may_write_a_saved_tensor_until_the_backward(x):
    def forward(x):
        y = x + 1
        z = y.sin()
        side.wait_stream(MODULE.current_stream(DEVICE))
        with MODULE.stream(side):
            ferry.sim.work(5, DEVICE)
            y.data.mul_(2)
        del y
        loss = z.exp().exp().sum()
        MODULE.current_stream(DEVICE).wait_stream(side)
        return loss

    side = MODULE.Stream(DEVICE)
    assert_gradients_are_plain(forward, x)


@pytest.mark.parametrize("saved_as", ["input", "output"])
def test_a_saved_tensor_may_be_given_other_data(x, saved_as):
    def forward(x):
        y = x + 1 if saved_as == "input" else x.exp()
        z = y.sin() if saved_as == "input" else y + 1
        y.data = y.data * 2
        del y
        return z.cos().cos().sum()

    assert_gradients_are_plain(forward, x)


def test_a_second_backward_sees_what_the_first_wrote_through_data(x):
    class Counts(torch.autograd.Function):
        @staticmethod
        def forward(context, y):
            context.save_for_backward(y)
            return y.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0].data.add_(1)

    assert_gradients_are_plain(lambda x: Counts.apply((x + 1).sin() + 1).sin().sum(), x, times=3)


def test_a_tensor_among_many_that_are_held_leaves_once_it_is_dropped(x):
    with counted() as calls, ferry.offload_activations(budget=0):
        held = [x + index for index in range(100)]
        losses = [one.sin().sum() for one in held]
        del held[40]
        before = ferry.sim.counters()["d2h"]
        losses += [x[:1].sin() for _ in range(4)]
        assert ferry.sim.counters()["d2h"] == before + 1
    assert calls["d2h"] == 1
