"""What a moved tensor is, and what the options of `to` do to it."""

import io

import pytest
import torch
from batches import LARGE, assert_arrived, assert_values, both_layouts, make, pinned, placed

import torchferry as ferry

DTYPES = (torch.bool, torch.uint8, torch.int16, torch.int64, torch.half, torch.bfloat16, torch.double, torch.cfloat)


@pytest.fixture(params=["up", "down"])
def route(request, device):
    """Where a batch starts, and where it goes."""
    cpu = torch.device("cpu")
    return (cpu, device) if request.param == "up" else (device, cpu)


def assert_like_tensor_to(sources, target, **options):
    moved, expected = ferry.to(sources, target, **options), placed(sources, target)
    assert [(tensor.shape, tensor.stride()) for tensor in moved] == [(t.shape, t.stride()) for t in expected]
    assert_arrived(moved, placed(expected, "cpu"), target)


@both_layouts
def test_dtypes_and_dense_layouts_are_kept(route, packed):
    start, target = route
    tensors = [(torch.rand(size) * 2).to(dtype) for dtype in DTYPES for size in ((), (0, 3), (7,))]
    tensors += [torch.rand(2, 3, 5, size).to(memory_format=torch.channels_last) for size in (4, LARGE // 20)]
    sources = placed(tensors, start)
    sources += [torch.rand(6, 5).to(start).t(), torch.rand(LARGE).to(start)[3:], torch.rand(9).to(start)[1:4]]
    assert_like_tensor_to(sources, target, packed=packed)


@both_layouts
def test_strided_sources_arrive_dense(route, packed):
    start, target = route
    small, large = placed([torch.rand(8, 6), torch.rand(LARGE, 3)], start)
    assert_like_tensor_to([small[::2, 1:], small[0].expand(3, 6), large[:, :2]], target, packed=packed)


def test_each_result_has_storage_of_its_own(route):
    start, target = route
    values = make("many")
    moved = ferry.to(placed(values, start), target)
    assert [tensor.untyped_storage().nbytes() for tensor in moved] == [tensor.nbytes for tensor in values]
    saved = io.BytesIO()
    torch.save(moved[0], saved)
    assert saved.tell() < 8000
    moved[0].resize_(1000)
    assert_values([moved[0][:20].view(5, 4), *moved[1:]], values)


def test_packed_results_are_aligned_and_have_their_own_versions(route):
    start, target = route
    moved = ferry.to(placed(make("many"), start), target, packed=True)
    assert len({tensor.untyped_storage().data_ptr() for tensor in moved}) == 1
    assert {tensor.data_ptr() % 256 for tensor in moved} == {0}
    versions = [tensor._version for tensor in moved]
    moved[0].copy_(torch.rand(5, 4))
    assert [tensor._version for tensor in moved] == [versions[0] + 1, *versions[1:]]


@pytest.mark.parametrize("source", ["pageable", "pinned", "device"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_casts_floats_as_tensor_to_does(device, source, dtype):
    values = make()
    sources = {"pageable": values, "pinned": pinned(values), "device": placed(values, device)}[source]
    target = "cpu" if source == "device" else device
    expected = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in values]
    assert_arrived(ferry.to(sources, target, dtype=dtype), expected, target)


def test_keys_choose_what_is_cast_and_what_stays(route):
    start, target = route
    image, boxes, sizes = torch.rand(LARGE), torch.rand(3, 4), torch.arange(2).to(start)
    batch = {"image": [image.to(start)], "target": {"boxes": boxes.to(start), "sizes": sizes}}
    moved = ferry.to(batch, target, dtype={"image": torch.bfloat16}, skip_keys=["sizes"])
    assert_arrived([*moved["image"], moved["target"]["boxes"]], [image.bfloat16(), boxes], target)
    assert moved["target"]["sizes"] is sizes


def test_a_batch_in_place_comes_back_as_it_is(device):
    batch = {"x": placed(make("few"), device)}
    before = ferry.stats()
    assert ferry.to(batch, device) is batch
    assert ferry.stats() == before


def test_a_device_without_an_index_is_the_current_one(machine, device):
    for current in filter(None, (device, machine.peer)):
        with machine.module.device(current):
            assert ferry.to(torch.rand(3), device.type).device == current


def test_gradients_flow_back_through_a_move(device):
    weight, data = torch.rand(5, requires_grad=True), torch.rand(5)
    torch.mul(*ferry.to([weight, data], device)).sum().backward()
    assert torch.equal(weight.grad, data)
