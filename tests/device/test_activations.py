"""Offloaded activations give a plain run's gradients, however far the device or the link lags."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchferry as ferry

ROWS, WIDTH = 2048, 32
BYTES = 4 * ROWS * WIDTH  # of one activation
DEPTH = 8
BUDGETS = [None, 0, 3 * BYTES]


@pytest.fixture
def x(device):
    return torch.rand(ROWS, WIDTH).to(device).requires_grad_()


def chain(x, depth=DEPTH):
    for _ in range(depth):
        x = (x + 1).sin()
    return x


def gradient(forward, x, context=None):
    with context or contextlib.nullcontext():
        loss = forward(x).sum()
    return torch.autograd.grad(loss, x)[0]


def offloaded(forward, x, budget=0):
    return gradient(forward, x, ferry.offload_activations(budget=budget))


@contextlib.contextmanager
def moving(activations):
    """Fails unless the block copies as many bytes as that many activations have."""
    before = ferry.stats().bytes
    yield
    assert (ferry.stats().bytes - before) / BYTES == activations


def allocated(machine):
    """Autograd's thread holds on to the results of a backward for a moment, so this gives it another to run first."""
    empty = torch.ones(0, device=machine.device, requires_grad=True)
    empty.clone().backward(empty)
    gc.collect(1)
    return machine.module.memory_allocated(machine.device)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("stall", ["busy", "slow_link"])
def test_gradients_are_right_and_the_host_does_not_wait(machine, x, stall, budget):
    expected = gradient(chain, x)
    machine.warm_up(lambda: offloaded(lambda x: chain(2 * x), x, budget))
    with getattr(machine, stall)():
        got = [offloaded(chain, x, budget) for _ in range(2)]
    assert_close(got, [expected] * 2)


@pytest.mark.parametrize(("budget", "staying"), [(None, 2), (0, 0), (3 * BYTES, 3), ("1GiB", DEPTH)])
def test_the_budget_is_what_stays(machine, x, budget, staying):
    before = allocated(machine)
    with ferry.offload_activations(budget=budget):
        loss = chain(x).sum()
    assert (allocated(machine) - before) // BYTES == staying
    torch.autograd.grad(loss, x, retain_graph=True)
    assert (allocated(machine) - before) // BYTES <= staying
    del loss
    assert allocated(machine) == before


@pytest.mark.parametrize(("budget", "down", "up"), [(None, DEPTH - 1, DEPTH - 2), ("1GiB", 0, 0)])
def test_the_newest_activations_do_not_travel(x, budget, down, up):
    with moving(down + up):
        offloaded(chain, x, budget)


def test_reserved_memory_does_not_grow_with_the_hosts_lead(machine, device, x):
    machine.warm_up(lambda: offloaded(chain, x, None))
    before = machine.module.memory_reserved(device)
    with machine.busy():
        for _ in range(4):
            offloaded(chain, x, None)
        assert machine.module.memory_reserved(device) == before


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_result_that_outlives_its_block_may_still_be_written(x, budget):
    def gradient_after_a_write(context):
        with context:
            y = x.tanh()
        y.data.round_()
        return torch.autograd.grad(y.sum(), x)

    with moving(0):
        got = gradient_after_a_write(ferry.offload_activations(budget=budget))
    assert_close(got, gradient_after_a_write(contextlib.nullcontext()))


class Fill(torch.autograd.Function):
    """Its backward leaves a value in a saved buffer, for that of `Scale`."""

    @staticmethod
    def forward(ctx, x, buffer):
        ctx.save_for_backward(buffer)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].data.fill_(5)
        return gradient, None


class Scale(Fill):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("budget", BUDGETS)
def test_a_backward_sees_its_own_write_to_a_saved_buffer(x, budget, create_graph):
    def forward(x):
        buffer = torch.zeros_like(x)
        return chain(Fill.apply(chain(Scale.apply(x, buffer), 2), buffer), 1).sum()

    with ferry.offload_activations(budget=budget):
        got = torch.autograd.grad(forward(x), x, create_graph=create_graph)[0]
    assert_close(got, gradient(forward, x))


def test_a_storage_that_is_saved_again_and_again_travels_once(x):
    def forward(x):
        y = x + 1
        z = (y * y.detach()).sum() + y.t().sin().sum() + y[1:, ::2].cos().sum() + y[:1].expand(9, -1).sin().sum()
        return z + chain(y.sin(), 1).sum()

    expected = gradient(forward, x)
    with moving(2 * 2):
        assert_close(offloaded(forward, x), expected)


class Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, make):
        ctx.save_for_backward(make(x))
        return x.sum()


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y[3:, 1::2],
        lambda y: y.t(),
        lambda y: y[5:6].expand(7, -1),
        lambda y: y.unfold(1, 4, 2),
        lambda y: y[:0],
        lambda y: y.view(torch.int16)[1:],
        lambda y: y.view(torch.complex64).conj(),
        lambda y: y.view(torch.complex64).conj().imag,
    ],
)
def test_a_view_comes_back_as_it_was(x, view):
    def facts(tensor):
        return tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()

    with moving(2):
        with ferry.offload_activations(budget=0):
            loss = Save.apply(x, lambda x: view(x + 1))
        (saved,) = loss.grad_fn.saved_tensors
    expected = view(x.detach() + 1)
    assert facts(saved) == facts(expected)
    assert torch.equal(saved, expected)


class Marked(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


STAYING = {
    "parameter": lambda weight: weight,
    "view of a parameter": lambda weight: weight.t(),
    "detached parameter": lambda weight: weight.detach(),
    "subclass": lambda weight: weight.detach().clone().as_subclass(Marked),
    "small": lambda weight: weight[:64].clone(),
    "on the host": lambda weight: weight.cpu(),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make", STAYING.values(), ids=STAYING)
def test_weights_and_others_stay_and_are_still_checked(x, make, frozen):
    weight = nn.Parameter(x.detach().clone(), requires_grad=not frozen)
    with moving(0):
        with ferry.offload_activations(budget=0):
            saved = make(weight)
            address, scale = saved.data_ptr(), torch.ones((), device=saved.device, requires_grad=True)
            product = saved * scale
            del saved
        saved = product.grad_fn._saved_self
    assert saved.data_ptr() == address
    saved.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


class WithoutMemory(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        pytest.fail(f"{operator} ran")


def test_a_wrapper_subclass_passes_through_untouched(device, x):
    wrapper = torch.Tensor._make_wrapper_subclass(WithoutMemory, x.shape, device=device)
    with ferry.offload_activations(budget=0):
        loss = Save.apply(x, lambda _: wrapper)
    assert loss.grad_fn.saved_tensors[0] is wrapper


@pytest.mark.parametrize("budget", [None, 0])
@pytest.mark.parametrize("change", [torch.Tensor.zero_, lambda y: y[1].zero_(), lambda y: y.detach().zero_()])
def test_a_change_in_place_fails_the_earlier_save_only(x, change, budget):
    def forward(x):
        y = x + 1
        first = chain(y.sin())
        change(y)
        return first.sum(), chain(y.cos()).sum()

    with ferry.offload_activations(budget=budget):
        first, second = forward(x)
    assert_close(torch.autograd.grad(second, x, retain_graph=True), torch.autograd.grad(forward(x)[1], x))
    with pytest.raises(RuntimeError, match=r"shape \[2048, 32\].* modified by an inplace operation"):
        first.backward()


def through_data(x):
    y = x.tanh()
    y.data.round_()
    return y.sin()


def through_unsafe_chunks(x):
    left, right = (x + 1).unsafe_chunk(2, 1)
    return left.sigmoid_() * right.tanh_()


def after_python_saw_the_storage(x):
    y = x.exp()
    y.untyped_storage()
    return y + 1


@pytest.mark.parametrize("forward", [through_data, through_unsafe_chunks, after_python_saw_the_storage])
def test_a_storage_leaves_with_its_last_values(x, forward):
    expected = gradient(forward, x)
    with moving(2):
        assert_close(offloaded(forward, x), expected)


def model_on(device):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(WIDTH)) for _ in range(4))
    return nn.Sequential(*blocks).to(device)


def checkpointed(reentrant):
    def forward(model, x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return forward


def under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x)


def with_a_penalty(model, x):
    return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]


def in_nested_contexts(model, x):
    for block, budget in zip(model, [*BUDGETS, "1GiB"], strict=True):
        with ferry.offload_activations(budget=budget) if model.is_offloaded else contextlib.nullcontext():
            x = block(x)
    return x


FORWARDS = {
    "plain": nn.Sequential.forward,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "autocast": under_autocast,
    "double backward": with_a_penalty,
    "nested": in_nested_contexts,
}


@pytest.mark.parametrize(("budget", "backward_inside"), [(None, False), (0, True)])
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_a_model_gets_the_gradients_of_a_plain_run(device, x, forward, budget, backward_inside):
    def gradients(is_offloaded):
        model = model_on(device)
        model.is_offloaded = is_offloaded
        with ferry.offload_activations(budget=budget) if is_offloaded else contextlib.nullcontext():
            loss = (forward(model, x) * x).mean()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    before = ferry.stats().bytes
    assert_close(gradients(True), gradients(False))
    assert ferry.stats().bytes > before


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_recomputes_does_not_travel(x, reentrant):
    with moving(2), ferry.offload_activations(budget=0):
        loss = checkpoint(chain, x + 1, use_reentrant=reentrant).square()[:1].sum()
    with moving(2), ferry.offload_activations(budget=0):
        loss.backward()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 1, 0)])
@pytest.mark.parametrize("budget", BUDGETS)
def test_forwards_share_a_budget_and_go_backward_in_any_order(machine, x, budget, order):
    expected = [gradient(lambda x, scale=scale: chain(scale * x, 4), x) for scale in (1, 2, 3)]
    before, losses = allocated(machine), []
    for scale in (1, 2, 3):
        with ferry.offload_activations(budget=budget):
            losses.append(chain(scale * x, 4).sum())
    for index in order:
        assert allocated(machine) - before < 4 * BYTES
        assert_close(torch.autograd.grad(losses[index], x, retain_graph=True)[0], expected[index])
    del losses
    assert allocated(machine) == before


def test_a_graph_may_die_while_its_downloads_are_queued(machine, x):
    expected = gradient(chain, x)
    machine.warm_up(lambda: offloaded(chain, x, None))
    before = allocated(machine)
    with machine.slow_link():
        with ferry.offload_activations():
            chain(2 * x)
        assert allocated(machine) == before
        got = offloaded(chain, x, None)
    assert_close(got, expected)


def test_a_graph_may_die_while_its_uploads_are_queued(machine, device, x):
    with ferry.offload_activations():
        middle = chain(x)
        loss = chain(middle, 2).sum()
    machine.settle()
    with machine.slow_link():
        torch.autograd.grad(loss, middle)
        del loss, middle
        fresh = [torch.ones(ROWS, WIDTH, device=device) for _ in range(DEPTH)]
    machine.settle()
    assert all(tensor.eq(1).all() for tensor in fresh)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_error_leaks_nothing_and_the_next_step_is_right(machine, x, error, in_backward):
    def fail(_):
        raise error

    def forward(x):
        y = chain(x, 4)
        y.register_hook(fail) if in_backward else fail(y)
        return chain(y, 4)

    expected, before = gradient(chain, x), allocated(machine)
    with contextlib.suppress(error):
        offloaded(forward, x, None)
        pytest.fail("the error was lost")
    assert allocated(machine) == before
    with moving(0):
        gradient(chain, x)
    assert_close(offloaded(chain, x, None), expected)


@pytest.mark.parametrize("budget", [None, 0])
def test_a_forward_on_several_streams(machine, x, budget):
    main, side = machine.current_stream(), machine.new_stream()

    def forward(x):
        for _ in range(3):
            y = x + 1  # from the main stream's pool, which reuses it as soon as it is freed
            side.wait_stream(main)
            with machine.on(side):
                z = y.sin()
                main.wait_stream(side)
                del y
                z = chain(z, 3)
            x = chain(x, 3)
            main.wait_stream(side)
            x = x + z
            side.wait_stream(main)
        return x

    expected = gradient(forward, x)
    machine.warm_up(lambda: offloaded(forward, x, budget))
    with machine.slow_link():
        got = offloaded(forward, x, budget)
    assert_close(got, expected)


def test_a_saved_tensor_may_be_read_on_another_stream(machine, device, x):
    with ferry.offload_activations(budget=0):
        y = (x + 1).sin()
    with machine.on_new_stream(), machine.busy():
        read = y.grad_fn._saved_self.detach().clone()
        with machine.on(machine.module.default_stream(device)):
            fresh = [torch.zeros(ROWS, WIDTH, device=device) for _ in range(DEPTH)]
    machine.settle()
    assert_close([read, fresh[0]], [x + 1, torch.zeros_like(x)])


def test_each_device_has_the_budget(machine, device, peer, x):
    def forward(x):
        return chain(chain(chain(x, 3).to(peer), 3).to(device), 3)

    expected = gradient(forward, x)
    with moving(2 * 9):
        assert_close(offloaded(forward, x), expected)
    assert_close(offloaded(forward, x, None), expected)


@pytest.fixture
def graph(machine):
    if not machine.backend.captures_graphs:
        pytest.skip("needs cuda")
    torch.set_warn_always(True)
    yield torch.cuda.CUDAGraph()
    torch.set_warn_always(False)


def test_a_captured_step_keeps_its_activations_and_says_so(machine, x, graph):
    graph.reset()
    with machine.on_new_stream():
        machine.settle()
        machine.warm_up(lambda: offloaded(chain, x))
    with pytest.warns(UserWarning, match="captured graph"), moving(0), torch.cuda.graph(graph):
        captured = offloaded(chain, x)
    x.detach().mul_(2)
    graph.replay()
    assert_close(captured, gradient(chain, x))


@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_a_capture_refuses_offloaded_activations_and_survives_their_end(machine, device, x, graph, budget):
    machine.settle()
    with machine.on_new_stream():
        with ferry.offload_activations(budget=budget):
            y = chain(x, 2)
            z = chain(y)
        graph.capture_begin()  # unlike torch.cuda.graph, it does not wait for the downloads
        doubled = 2 * x.detach()
        with pytest.raises(RuntimeError, match="Capture the forward too"):
            y.grad_fn._saved_self  # noqa: B018
        del y, z
        graph.capture_end()
        fresh = [torch.zeros(ROWS, WIDTH, device=device) for _ in range(DEPTH)]
        graph.replay()
        assert_close([doubled, fresh[0]], [2 * x, torch.zeros_like(x)])
