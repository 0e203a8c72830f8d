"""A moved tensor is what `Tensor.to` gives."""

import io
import json

import pytest
import torch
from helpers import DEVICE, LARGE, counted, mixed, numbers, tensors_in
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import torchferry as ferry

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.complex128]
VIEWS = {
    "whole": lambda tensor: tensor,
    "reversed dimensions": lambda tensor: tensor.permute(*reversed(range(tensor.dim()))) if tensor.dim() else tensor,
    "offset": lambda tensor: tensor[1:] if tensor.dim() else tensor,
    "stepped": lambda tensor: tensor[..., ::2] if tensor.dim() else tensor,
    "expanded": lambda tensor: tensor.expand(2, *tensor.shape),
    "conjugated": lambda tensor: tensor.conj(),
}
recipes = st.tuples(
    st.lists(st.sampled_from([0, 1, 2, 3, 7, 40]), max_size=3),
    st.sampled_from(DTYPES),
    st.lists(st.sampled_from(sorted(VIEWS)), max_size=2),
    st.sampled_from(["cpu", "pinned", "sim:1", "sim:2"]),
)


def build(shape, dtype, views, place):
    tensor = (torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.double) * 40).to(dtype)
    tensor = tensor.pin_memory() if place == "pinned" else tensor.to(place)
    for view in views:
        tensor = VIEWS[view](tensor)
    return tensor


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    batch=st.lists(recipes, max_size=8),
    device=st.sampled_from(["cpu", "sim:1"]),
    dtype=st.sampled_from([None, None, *FLOATS]),
    mode=st.sampled_from([None, True, False, "async"]),
    packed=st.booleans(),
)
def test_results_match_tensor_to(small_staging, batch, device, dtype, mode, packed):
    torch.manual_seed(0)
    sources = [build(*recipe) for recipe in batch]
    if mode == "async":
        moved = ferry.to_async(sources, device, dtype=dtype, packed=packed).result()
    else:
        moved = ferry.to(sources, device, dtype=dtype, non_blocking=mode, packed=packed)
    for got, source in zip(moved, sources, strict=True):
        wanted = source.to(device, dtype if source.is_floating_point() else None)
        assert (got is source) == (wanted is source)
        assert (got.device, got.dtype, got.shape, got.stride()) == (
            wanted.device,
            wanted.dtype,
            wanted.shape,
            wanted.stride(),
        )
        assert torch.equal(got.cpu(), wanted.cpu())
        if got is not source:
            assert got._version == 0 and not (got.is_cpu and got.is_pinned())
            assert packed or (got.storage_offset() == 0 and got.untyped_storage().nbytes() == got.nbytes)
    assert ferry.stats().staging_bytes <= 64 << 10


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_result_owns_its_storage(device):
    first, second = ferry.to(ferry.to([numbers(), numbers(4)], "sim:2"), device)
    first.resize_(1000).fill_(0)
    file = io.BytesIO()
    torch.save(second, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())).cpu(), numbers(4))


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
@pytest.mark.parametrize("source", ["cpu", "sim:2"])
def test_packed_results_are_aligned_and_versioned_apart(source, device):
    batch = ferry.to(mixed(1), source)
    moved = [
        got
        for got, old in zip(tensors_in(ferry.to(batch, device, packed=True)), tensors_in(batch), strict=True)
        if got is not old
    ]
    assert all(tensor.data_ptr() % 256 == 0 for tensor in moved)
    for tensor in moved:
        tensor.zero_()
    assert all(tensor._version == 1 for tensor in moved)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.complex64])
def test_rare_dtypes_cross_bit_for_bit(dtype):
    sources = [torch.randint(256, (size,), dtype=torch.uint8).view(dtype) for size in (8, 24, 4 * LARGE)]
    for got, source in zip(ferry.to(ferry.to(sources, DEVICE), "cpu"), sources, strict=True):
        assert got.dtype == dtype and torch.equal(got.view(torch.uint8), source.view(torch.uint8))


def test_thousands_of_tensors_share_a_copy_in_both_directions():
    sources = [numbers(1 + index % 3, index) for index in range(5000)]
    with counted() as calls:
        there = ferry.to(sources, DEVICE)
        back = ferry.to(there, "cpu")
    assert (calls["h2d"], calls["d2h"]) == (1, 1)
    assert torch.equal(torch.cat(there).cpu(), torch.cat(sources)) and torch.equal(torch.cat(back), torch.cat(sources))


def test_a_narrowing_cast_halves_the_bytes_on_the_link():
    image = numbers(2 * LARGE)
    with counted() as calls:
        there = ferry.to(image, DEVICE, dtype=torch.bfloat16)
        ferry.to(ferry.to(there, DEVICE, dtype=torch.float), "cpu", dtype=torch.half)
    assert calls["bytes"] == image.nbytes


def test_results_follow_the_callers_modes():
    with torch.inference_mode():
        made_inside = ferry.to(mixed(0), DEVICE)
    assert all(tensor.is_inference() for tensor in tensors_in(made_inside))
    assert not any(tensor.is_inference() for tensor in tensors_in(ferry.to(made_inside, "cpu")))
    weights = [torch.nn.Parameter(numbers()), torch.nn.Parameter(numbers(LARGE)[::2])]
    with torch.no_grad(), counted() as calls:
        moved = ferry.to(weights, DEVICE)
    assert calls["pageable"] == 0 and [(type(t), t.requires_grad) for t in moved] == [(torch.Tensor, False)] * 2


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_results_dispatch_and_report_their_layout_as_torchs_own(device, inference):
    def traits(tensor):
        formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        layouts = [tensor.is_contiguous(memory_format=layout) for layout in formats]
        return torch._C._dispatch_keys(tensor).raw_repr(), layouts, tensor.stride(), tensor.numel()

    sources = [torch.ones(shape, device="sim:2") for shape in [(), (0,), (3, 1), (2, 1, 3, 3), (2, 1, 2, 2, 2)]]
    sources += [torch.ones(2, 3, 4, 5, device="sim:2").to(memory_format=torch.channels_last), sources[2].T]
    with torch.inference_mode(inference):
        assert [traits(got) for got in ferry.to(sources, device)] == [traits(source.to(device)) for source in sources]


def test_a_version_counter_is_reused_only_when_nothing_shares_it():
    sources = [numbers() for _ in range(8)]
    survivors = [result.add_(1).detach() for result in ferry.to(sources, DEVICE)][::2]
    results = ferry.to(sources, DEVICE)
    assert [result._version for result in results] == [0] * 8
    for result in results:
        result.add_(1).add_(1)
    assert [survivor._version for survivor in survivors] == [1] * 4


def test_gradients_flow_in_both_directions_and_in_forward_mode():
    leaf = numbers().requires_grad_()
    there = ferry.to({"x": leaf, "y": numbers()}, DEVICE, dtype=torch.double)
    ferry.to(there["x"] * there["y"], "cpu").sum().backward()
    assert torch.equal(leaf.grad, numbers())
    with torch.autograd.forward_ad.dual_level():
        dual = ferry.to(torch.autograd.forward_ad.make_dual(numbers(), numbers(6, 9)), DEVICE)
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent.cpu(), numbers(6, 9))


def test_a_data_subclass_is_coalesced_and_keeps_its_class_and_attributes():
    class Boxes(torch.Tensor):
        pass

    boxes = numbers().as_subclass(Boxes)
    boxes.canvas = (480, 640)
    with counted() as calls:
        moved, again, _ = ferry.to([boxes, boxes, numbers()], DEVICE)
    assert calls["h2d"] == 1 and moved is again and type(moved) is Boxes and moved.canvas == (480, 640)
    back = ferry.to_async(moved, "cpu").result()
    assert type(back) is Boxes and back.canvas == (480, 640) and torch.equal(back, boxes)
    assert ferry.to(moved, DEVICE) is moved


def test_a_subclass_with_its_own_to_is_asked():
    class Stubborn(torch.Tensor):
        def to(self, device):
            return ("asked", device)

    assert ferry.to([numbers().as_subclass(Stubborn)], DEVICE, non_blocking=True) == [("asked", DEVICE)]


def test_sparse_and_nested_tensors_mix_with_dense_ones():
    batch = [
        torch.eye(3).to_sparse(),
        torch.nested.nested_tensor([numbers(2), numbers(3)], layout=torch.jagged),
        numbers(),
    ]
    sparse, jagged, dense = ferry.to_async(ferry.to_async(batch, DEVICE).result(), "cpu").result()
    assert torch.equal(sparse.to_dense(), torch.eye(3))
    assert torch.equal(jagged.values(), batch[1].values())
    assert torch.equal(dense, numbers())


def test_modes_and_transforms_see_each_copy():
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    batch = [numbers(), numbers()]
    with Spy():
        ferry.to(batch, DEVICE)
    assert seen.count(torch.ops.aten._to_copy.default) == 2
    doubled = torch.vmap(lambda row: ferry.to([row], DEVICE)[0] * 2)(numbers().view(2, 3))
    assert torch.equal(doubled.cpu().flatten(), numbers() * 2)


def test_stats_agree_with_the_device():
    before = ferry.stats()
    with counted() as calls:
        ferry.to(ferry.to([mixed(0), numbers().requires_grad_()], DEVICE), "cpu")
    after = ferry.stats()
    assert after.copies - before.copies == calls["h2d"] + calls["d2h"]
    assert after.bytes - before.bytes == calls["bytes"]
    assert after.host_waits - before.host_waits == calls["host_waits"]
    assert 0 < after.staging_bytes <= 128 << 20


def test_phases_appear_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        ferry.to(ferry.to(mixed(0), DEVICE), "cpu")
    phases = {f"ferry::{name}" for name in ("flatten", "plan", "upload", "download", "land", "rebuild")}
    assert phases <= {event.name for event in profile.events()}


def test_a_storage_that_starts_off_a_word_is_gathered_in_narrower_words(tmp_path):
    resident = numbers(9).to(DEVICE)
    shifted = torch.empty(0, device=DEVICE).set_(resident.untyped_storage()[4:])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        moved = ferry.to([shifted, resident[:8]], "cpu")
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    words = next(event["args"]["Input Dims"][0] for event in events if event["name"] == "aten::_foreach_copy_")
    assert words == [[8], [8]] and torch.equal(moved[0], numbers(8, 2))


@pytest.mark.parametrize("move", [ferry.to, lambda *args: ferry.to_async(*args).result()])
def test_many_small_tensors_do_not_all_exist_twice(small_staging, move):
    batches = [[numbers(512, seed + index) for index in range(200)] for seed in range(3)]
    torch.sim.reset_peak_memory_stats(DEVICE)
    before = torch.sim.memory_allocated(DEVICE)
    with ferry.sim.check():
        totals = [torch.stack(move(batch, DEVICE)[-1:]).sum() for batch in batches]
        assert [total.item() for total in totals] == [batch[-1].sum().item() for batch in batches]
    assert torch.sim.max_memory_allocated(DEVICE) - before <= 200 * 2048 + (64 << 10)


def test_bytes_at_any_alignment_survive_copies_that_bypass_the_cache():
    whole = torch.randint(256, (10 << 20,), dtype=torch.uint8)
    sizes = [4095, 4096, 4097, 4111, 300_001, 900_007, (9 << 20) + 13] * 2
    batch = [whole[start : start + size] for start, size in enumerate(sizes, 1)]
    returned = ferry.to(ferry.to(batch, DEVICE), "cpu")
    out = [torch.zeros(size + start, dtype=torch.uint8)[start:] for start, size in enumerate(sizes, 3)]
    ferry.to(ferry.to(batch, DEVICE), "cpu", out=out)
    assert all(map(torch.equal, [*returned, *out], batch * 2))
