"""Inside its call, forward or backward, a streamed block is an ordinary module."""

import contextlib
import copy
import dataclasses
import functools
import gc
import math
import threading

import pytest
import torch
from helpers import MODULE, TYPE, eventually
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, allocated, assert_agree, offloaded, on_meta, sample
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchferry as ferry
from torchferry.sim._testing import busy


@pytest.fixture(autouse=True)
def _training(_inference):
    with torch.enable_grad():
        yield


def pair(model, slots=2, device=DEVICE):
    model.requires_grad_(False)
    resident = copy.deepcopy(model).to(device)
    files = copy.deepcopy(model.state_dict()) if device == "cpu" else None  # nothing else streams to the CPU
    return ferry.offload(model, device, budget=slots * BLOCK + 2048, train=True, checkpoint=files), resident


def slope(model, device=DEVICE, loss=lambda model, x: model(x).square().sum()):
    x = torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH).to(device).requires_grad_()
    return torch.autograd.grad(loss(model, x), x)[0].cpu()


def assert_same_slope(models, **options):
    with ferry.sim.check():
        for _ in range(2):
            torch.testing.assert_close(*(slope(model, **options) for model in models))


class TakesAddresses(Layer):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x, saved, kept):
            context.save_for_backward(saved)
            context.kept = kept
            assert saved.data_ptr() == kept.data_ptr()
            return x @ saved

        @staticmethod
        def backward(context, gradient):
            assert context.saved_tensors[0].data_ptr() == context.kept.data_ptr()
            return gradient @ context.kept, None, None

    def forward(self, x):
        assert type(self.linear.weight) is nn.Parameter and not vars(self.linear.weight).keys() - {"_is_param"}
        return torch.tanh(self.Kernel.apply(x, self.linear.weight, self.linear.weight.t()))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH // 2, WIDTH, dtype=torch.cfloat) / 8)

    def forward(self, x):
        return (torch.fft.fft(x) @ self.weight.conj().T @ self.weight).imag.tanh()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(WIDTH, WIDTH // 4, bias=False)

    def forward(self, x):
        self.cell.flatten_parameters()
        return self.cell(x)[0].repeat(1, 4)


class CastsTwice(Layer):
    def forward(self, x):
        part = self.linear.weight.t()[1:].half()[1:].double()
        return torch.tanh(x[:, 2:].double() @ part).float()


@pytest.mark.parametrize("device", [DEVICE, "cpu"], ids=["accelerator", "cpu"])
@pytest.mark.parametrize("layer", [TakesAddresses, Spectral, Recurrent, CastsTwice])
def test_gradients_are_a_resident_models(layer, device):
    assert_same_slope(pair(Stack(layer=layer), device=device), device=device)


@pytest.mark.parametrize("layer", [TakesAddresses, Spectral, Recurrent, CastsTwice])
def test_a_graph_keeps_no_weight_on_the_device(layer):
    model, resident = pair(Stack(layer=layer))
    x = sample().to(DEVICE).requires_grad_()

    def held_by_graph(one):
        before, loss = allocated(), one(x).sum()
        return allocated() - before, loss

    assert held_by_graph(model)[0] <= held_by_graph(resident)[0] - (layer is CastsTwice) * 7 * BLOCK


def test_a_parent_that_conjugates_its_childrens_weights():
    class Parent(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = Spectral.forward(layer, x)
            return x

    assert_same_slope(pair(Parent(layer=Spectral)))


def test_a_backward_may_enter_a_block_by_a_side_door():
    class HasAuxiliaryLoss(Layer):
        def forward(self, x):
            self.auxiliary = (x @ self.linear.weight).square().mean()
            return super().forward(x).detach() + x

    def loss(model, x):
        model(x)
        return sum(layer.auxiliary for layer in model.layers[::2])

    assert_same_slope(pair(Stack(layer=HasAuxiliaryLoss)), loss=loss)


def test_a_gradient_may_enter_through_a_dataclass_without_train():
    class Unwraps(Layer):
        def forward(self, box):
            return type(box)(super().forward(box.x))

    box = dataclasses.make_dataclass("Box", ["x"])
    model, x = offloaded(Stack(layer=Unwraps).requires_grad_(False))[0], sample().to(DEVICE).requires_grad_()
    before, loss = allocated(), model(box(x)).x.sum()
    assert allocated() - before < BLOCK and torch.autograd.grad(loss, x)[0].isfinite().all()


def test_a_view_in_an_output_or_an_attribute_lasts_and_any_other_raises():
    class Leaks(Layer):
        def forward(self, x):
            self.row = self.linear.weight[0]
            hidden.append(self.linear.weight[1])
            return super().forward(x), {"row": self.linear.weight[2]}

    hidden, (model, resident) = [], pair(Stack(layer=Leaks))
    outputs = [layer(sample().requires_grad_()) for layer in model.layers]
    expected = resident.layers[0].linear.weight
    assert torch.equal(model.layers[0].row, expected[0]) and torch.equal(outputs[0][1]["row"], expected[2])
    with pytest.raises(RuntimeError, match="Clone it inside the call"):
        hidden[0].cpu()


def test_a_graph_outlives_its_dropped_model():
    def loss(model, x):
        result = model()(x).sum()
        gc.collect()
        return result

    reference = Stack()
    builders = (lambda: pair(copy.deepcopy(reference))[0], lambda: copy.deepcopy(reference).to(DEVICE))
    assert_same_slope(builders, loss=loss)


def test_a_backward_that_cannot_read_its_weights_says_why():
    class Fails(dict):
        is_broken = False

        def __getitem__(self, key):
            if self.is_broken:
                raise OSError("the disk is gone")
            return super().__getitem__(key)

    resident = Stack().requires_grad_(False)
    files = Fails(resident.state_dict())
    model = ferry.offload(on_meta(Stack).requires_grad_(False), DEVICE, budget=2 * BLOCK, checkpoint=files)
    loss = model(sample().requires_grad_()).sum()
    files.is_broken = True
    with pytest.raises((RuntimeError, OSError), match="the disk is gone"):
        loss.backward()
    files.is_broken = False
    assert_same_slope((model, copy.deepcopy(resident).to(DEVICE)))


def test_a_dispatch_mode_sees_what_it_sees_in_a_resident_model():
    class Records(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[-1].append(func)
            return func(*args, **kwargs or {})

    seen = []
    for model in pair(Stack()):
        x = sample().to(DEVICE).requires_grad_()
        seen.append([])
        with Records():
            model(x).sum().backward()
    assert seen[0] == seen[1]


def test_selective_checkpointing():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def loss(model, x):
        for layers in (model.layers[:3], model.layers[3:4], model.layers[4:]):
            x = checkpoint(nn.Sequential(*layers), x, use_reentrant=False, context_fn=contexts)
        return x.square().sum()

    assert_same_slope(pair(Stack()), loss=loss)


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.func.grad(lambda x: model(x).sum()),
        lambda model: torch.func.vmap(torch.func.grad(lambda x: model(x).sum())),
        lambda model: torch.func.jacrev(model),
        lambda model: lambda x: torch.func.jvp(model, (x,), (x,))[1],
        lambda model: lambda x: torch.func.functional_call(model, {"layers.1.linear.bias": x[0]}, x),
    ],
    ids=["grad", "vmap", "jacrev", "jvp", "functional_call"],
)
def test_function_transforms(transform):
    models, x = pair(Stack(4)), sample().to(DEVICE)
    torch.testing.assert_close(*(transform(model)(x) for model in models))
    assert_same_slope(models)


@pytest.mark.parametrize("holder", [nn.Buffer, functools.partial(nn.Parameter, requires_grad=False)])
def test_running_statistics_are_updated(holder):
    class Normalizes(Layer):
        def __init__(self):
            super().__init__()
            self.statistics = holder(torch.ones(2 * WIDTH, WIDTH))

        def forward(self, x):
            return nn.functional.batch_norm(self.linear(x), *self.statistics[:2], training=self.training)

    models, x = pair(Stack(layer=Normalizes), slots=6), torch.randn(8, WIDTH).to(DEVICE)
    assert "Offloaded" in repr(models[0].layers[3].statistics)
    for model in models:
        model(x), model(x + 1)
    torch.testing.assert_close(*(model.eval()(x) for model in models))


def test_a_tie_through_data_holds_until_after_restore():
    model, reference = offloaded(Stack())
    with torch.no_grad():
        for one in (model, reference):
            one.layers[6].linear.weight.data = one.layers[1].linear.weight.data
            one.layers[1].linear.weight.mul_(2)
        assert_agree(model, reference)
        for one in (ferry.restore(model), reference):
            one.layers[6].linear.weight.neg_()
        assert_agree(model, reference)


def test_a_thread_outside_a_block_never_gets_the_slot_of_one_inside():
    def look(*_):
        other = threading.Thread(target=lambda: seen.append(layer.linear.weight))
        other.start()
        other.join()

    seen, model = [], pair(Stack())[0]
    layer = model.layers[2]
    layer.linear.register_forward_hook(look)
    model(sample())
    assert seen[0] is layer.linear.weight


def test_threads_train_through_the_same_blocks():
    def train(seed):
        with MODULE.stream(MODULE.Stream(DEVICE)), torch.autocast(TYPE, torch.bfloat16):
            found[seed] = [slope(model) for _ in range(5)]

    found, (model, resident) = {}, pair(Stack())
    with ferry.sim.check():
        threads = [threading.Thread(target=train, args=(seed,)) for seed in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    with torch.autocast(TYPE, torch.bfloat16):
        torch.testing.assert_close(found, {seed: [slope(resident)] * 5 for seed in range(3)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "update",
    [lambda weight: weight.copy_(weight - weight.grad), lambda weight: setattr(weight, "data", weight - weight.grad)],
    ids=["copy", "data"],
)
def test_a_hook_of_the_backward_may_update_a_weight_in_several_steps(update, dtype):
    def hook(weight):
        update(weight)
        weight.mul_(0.5).clamp_(-0.1, 0.1)

    models, x = pair(Stack()), sample().to(DEVICE, dtype)
    for model in models:
        model.to(dtype).layers[3].linear.weight.requires_grad_().register_post_accumulate_grad_hook(hook)
        model(x).sum().backward()
    torch.testing.assert_close(*(model(x) for model in models))


def test_a_layer_may_keep_notes_on_its_weight_and_caches_by_its_version():
    class Caches(Layer):
        version = None

        def forward(self, x):
            weight = self.linear.weight
            if not getattr(weight, "is_scaled", False):
                weight.data.mul_(2)
                weight.is_scaled = True
            if self.version != weight._version:
                self.version, self.cache = weight._version, {"rows": weight.double().t()}
            return torch.tanh(x.double() @ self.cache["rows"]).float()

    models, other = pair(Stack(layer=Caches)), Stack().state_dict()
    assert_same_slope(models)
    for model in models:
        model.load_state_dict(other)
    assert_same_slope(models)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    "view",
    [
        lambda weight: weight[3],
        lambda weight: weight[2:5, ::2],
        lambda weight: weight.t(),
        lambda weight: weight.view(-1),
        lambda weight: weight.reshape(2, -1).permute(1, 0)[1:],
        lambda weight: weight[...],
        lambda weight: weight.diagonal(),
        lambda weight: weight.chunk(2)[1].unsqueeze(0),
        lambda weight: weight.unbind()[1],
        lambda weight: weight.unfold(0, 2, 2),
        lambda weight: weight[1:].view(torch.int32),
        lambda weight: torch.view_as_complex(weight.view(-1, 2)).imag,
        lambda weight: weight.data.t().detach(),
    ],
)
def test_a_forward_may_write_through_the_data_of_a_view(view, mode):
    class Writes(Layer):
        def forward(self, x):
            output = super().forward(x)
            view(self.linear.weight).data.zero_()
            return output

    models, x = pair(Stack(4, Writes)), sample().to(DEVICE)
    for _ in range(2):
        with mode():
            torch.testing.assert_close(*(model(x) for model in models))
    torch.testing.assert_close(ferry.restore(models[0]).state_dict(), models[1].cpu().state_dict())


def test_a_raw_write_counts_once_torch_is_told_of_it():
    class Writes(Layer):
        def forward(self, x):
            weight = self.linear.weight
            weight.numpy()[0] += 0.1
            torch.autograd.graph.increment_version(weight)
            return super().forward(x)

    models, x = pair(Stack(4, Writes), device="cpu"), sample()
    for _ in range(2):
        torch.testing.assert_close(*(model(x) for model in models))


def test_a_forward_may_store_its_weight_or_a_parameter_made_from_it():
    class Stores(Layer):
        def forward(self, x):
            self.linear.bias *= 0.5
            if not hasattr(self, "made"):
                self.made = nn.Parameter(self.linear.weight.float().t(), requires_grad=False)
            return super().forward(x.double()).float() @ self.made

    models = [model.double() for model in pair(Stack(4, Stores), slots=2)]
    with torch.no_grad():
        torch.testing.assert_close(*(model(torch.ones(WIDTH).to(DEVICE)) for model in models))
    assert_same_slope(models)
    torch.testing.assert_close(ferry.restore(models[0]).state_dict(), models[1].cpu().state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_all_blocks_keeps_none_of_their_casts(reentrant):
    def loss(model, x):
        with torch.autocast(TYPE, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=reentrant).sum()

    models, gradients = pair(Stack(24)), []
    for model in models[::-1]:
        x, before = torch.ones(1, WIDTH).to(DEVICE).requires_grad_(), allocated()
        MODULE.reset_peak_memory_stats(DEVICE)
        loss(model, x).backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients) and MODULE.max_memory_allocated(DEVICE) - before < 5 * BLOCK


def test_a_view_lasts_while_an_earlier_graph_is_alive_or_under_a_transform():
    class Keeps(Layer):
        def forward(self, x):
            self.row = self.linear.weight[0]
            return super().forward(x), self.linear.weight[1]

    model, resident = pair(Stack(layer=Keeps))
    layer, x = model.layers[0], sample().to(DEVICE)
    pending = layer(x.clone().requires_grad_())
    with torch.no_grad():
        layer(x)
    assert pending[0].requires_grad and torch.equal(layer.row, resident.layers[0].linear.weight[0])
    torch.testing.assert_close(
        *(torch.func.grad(lambda x, one=one: math.prod(one(x)).sum())(x) for one in (layer, resident.layers[0]))
    )


@contextlib.contextmanager
def thread_inside(layer, stream):
    """Another thread is inside the layer's call, on `stream`, for the length of the `with`."""

    def pause(*_):
        if threading.current_thread() is thread:
            entered.set()
            may_leave.wait()

    def run():
        with MODULE.stream(stream), torch.no_grad():
            layer(sample())

    entered, may_leave, thread = threading.Event(), threading.Event(), threading.Thread(target=run)
    with layer.linear.register_forward_hook(pause):
        thread.start()
        entered.wait()
        try:
            yield may_leave
        finally:
            may_leave.set()
            thread.join()


def test_a_view_that_one_thread_keeps_is_safe_when_another_ends_the_loan():
    model, reference = offloaded(Stack(), 1)
    layer, kept = model.layers[2], []
    with torch.no_grad(), ferry.sim.check(), MODULE.stream(MODULE.Stream(DEVICE)):
        with thread_inside(layer, MODULE.Stream(DEVICE)):
            with layer.linear.register_forward_hook(lambda linear, *_: kept.append(linear.weight[1])):
                layer(sample())
            early = kept[0].clone()
        late = kept[0].clone()
        model(sample())
        assert torch.equal(early.cpu(), reference.layers[2].linear.weight[1]) and torch.equal(early, late)


def test_a_write_counts_while_another_thread_is_inside_the_block():
    model, reference = offloaded(Stack())
    with torch.no_grad(), thread_inside(model.layers[2], MODULE.Stream(DEVICE)) as may_leave:
        for one in (model, reference):
            one.layers[2].linear.weight.copy_(torch.eye(WIDTH))
        threading.Timer(0.1, may_leave.set).start()
        assert_agree(model.layers[2], reference.layers[2], runs=1)


def test_saved_casts_are_ordered_for_a_backward_that_begins_on_the_host():
    class EndsOnTheHost(CastsTwice):
        def forward(self, x):
            return super().forward(x).cpu().sin()

    def loss(model, x):
        stream.wait_stream(MODULE.current_stream(DEVICE))
        with MODULE.stream(stream):
            return model.layers[3](x).sum()

    stream = MODULE.Stream(DEVICE)
    assert_same_slope(pair(Stack(layer=EndsOnTheHost)), loss=loss)


def test_a_cast_that_a_parent_has_saved_takes_no_memory_and_notices_a_write():
    class Parent(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = torch.tanh(x.double() @ layer.linear.weight.double())
            return x

    models = pair(Parent())
    assert_same_slope(models)
    before, loss = allocated(), models[0](sample().requires_grad_()).sum()
    assert allocated() - before < BLOCK
    models[0].layers[2].linear.weight.data.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("then", ["drop", "write"])
def test_a_queued_copy_of_a_state_dict_gets_the_values_of_its_moment(then):
    if TYPE != "cuda" and then == "write":
        pytest.skip("only torch's own allocator of pinned memory says which streams have copied from a slab")
    with torch.no_grad():
        model, reference = offloaded(Stack())
        stream, key = MODULE.Stream(DEVICE), "layers.5.linear.weight"
        with MODULE.stream(stream):
            ferry.sim.work(100)
            moved = model.state_dict()[key].to(DEVICE, non_blocking=True)
        if then == "write":
            model.load_state_dict(Stack().state_dict())
        del model
        gc.collect()
        offloaded(Stack())
        stream.synchronize()
        assert torch.equal(moved.cpu(), reference.state_dict()[key])


def test_a_dropped_model_unpins_its_memory_and_waits_for_no_compute():
    def pinned():
        return ferry.stats().pinned_bytes - ferry.stats().staging_bytes

    gc.collect()
    before, model = pinned(), offloaded(Stack().requires_grad_(False))[0]
    x = sample().to(DEVICE)
    model(x)
    with busy(DEVICE):
        model(x)
        del model
        gc.collect()
    MODULE.synchronize(DEVICE)
    eventually(lambda: pinned() <= before)
