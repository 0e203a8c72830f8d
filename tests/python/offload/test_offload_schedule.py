"""What is copied when, how much memory it takes, and that nothing is read early or overwritten."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import MODULE, TYPE
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, allocated, assert_agree, counted, offloaded, sample
from torch import nn

import torchferry as ferry
from torchferry.sim._testing import Fault, busy, failing


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 8])
def test_any_order_is_right_and_stays_in_budget(slots):
    before = allocated()
    MODULE.reset_peak_memory_stats(DEVICE)
    model, reference = offloaded(Stack(), slots)
    for order in (None, [5, 5, 0, 7, 3], range(7, -1, -1), [], None):
        assert_agree(model, reference, order=order)
    assert MODULE.max_memory_allocated(DEVICE) - before < slots * BLOCK + BLOCK // 2


@pytest.mark.parametrize(("slots", "copies"), [(2, 8), (5, 5), (8, 0)])
def test_a_warm_forward_copies_each_streamed_block_once_and_never_waits(slots, copies):
    model, x = offloaded(Stack(), slots)[0], sample().to(DEVICE)
    order = [3, 0, 6, 1, 7, 2, 5, 4]
    model(x, order)
    with busy(DEVICE):
        moved = counted(lambda: model(x, order))
    assert (moved["h2d"], moved["side_copies"], moved["bytes"]) == (copies, copies, copies * BLOCK)
    assert moved["host_waits"] == moved["pageable"] == moved["pinned_allocs"] == 0


def test_a_block_takes_one_copy_for_each_slab_that_it_touches(small_slabs):
    model, reference = offloaded(Stack())
    assert_agree(model, reference)
    x = sample().to(DEVICE)
    assert counted(lambda: model(x))["h2d"] == 8 + 8 * BLOCK // small_slabs


def test_the_host_holds_the_weights_once_and_frees_them_on_restore(small_slabs):
    model = Stack()
    storages = [
        torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage()) for weight in model.parameters()
    ]
    pinned = counted(lambda: ferry.offload(model, DEVICE, budget=2 * BLOCK))["pinned_bytes"]
    assert pinned < 8 * BLOCK + small_slabs
    assert all(storage.expired() for storage in storages)
    assert counted(lambda: ferry.restore(model))["pinned_bytes"] <= -8 * BLOCK


@pytest.mark.parametrize("pinned_slabs", [0, 3])
def test_weights_that_cannot_be_pinned_stream_through_staging(pinned_slabs, small_slabs, small_staging):
    ferry.sim.set_pinned_limit(0)
    if TYPE == "cuda":
        torch._C._host_emptyCache()
    with pytest.raises(RuntimeError, match=r"out of (pinned )?memory"):
        torch.empty(1 << 22).pin_memory()  # on sim this also empties the cache
    ferry.sim.set_pinned_limit(ferry.sim.counters()["pinned_bytes"] + pinned_slabs * small_slabs + (16 << 10))
    with pytest.warns(UserWarning, match="short of pinned memory"):
        model, reference = offloaded(Stack())
    assert_agree(model, reference)
    x = sample().to(DEVICE)
    assert counted(lambda: model(x))["pageable"] == 0


@pytest.mark.filterwarnings("error:torchferry is short of")
def test_weights_are_pinned_after_a_failed_attempt_and_count_in_the_stats():
    gc.collect()
    before = ferry.stats()
    if TYPE == "cuda":
        torch._C._host_emptyCache()  # or no allocation might reach the driver
    with failing(Fault.PINNED_ALLOCATION) as fired:
        model = ferry.offload(Stack(), DEVICE, budget=2 * BLOCK)
    assert fired() and ferry.stats().pinned_bytes - before.pinned_bytes >= 8 * BLOCK
    ferry.restore(model)
    assert ferry.stats().pinned_bytes - ferry.stats().staging_bytes == before.pinned_bytes - before.staging_bytes


def test_tied_weights_are_stored_and_sent_once():
    model = Stack()
    model.layers[1].linear.weight = model.layers[0].linear.weight
    model.layers[1].linear.bias = nn.Parameter(model.layers[0].linear.bias.data)
    model, reference = offloaded(model)
    assert_agree(model, reference)
    x = sample().to(DEVICE)
    assert counted(lambda: model(x))["bytes"] == 7 * BLOCK
    first, second = (layer.linear for layer in ferry.restore(model).layers[:2])
    assert first.weight is second.weight
    assert first.bias.data_ptr() == second.bias.data_ptr()


def test_the_default_budget_is_half_of_the_free_memory():
    before = allocated()
    ferry.sim.set_memory_limit(before + 10 * BLOCK, DEVICE)
    model, reference = offloaded(Stack(), budget=None)
    assert 4 * BLOCK < allocated() - before <= 5 * BLOCK + 2048
    assert_agree(model, reference)


def test_an_offloaded_model_is_collected():
    before = allocated()
    model, reference = offloaded(Stack(), 3)
    assert_agree(model, reference)
    del model
    assert allocated() == before


def test_forwards_on_several_streams_have_no_race():
    model, reference = offloaded(Stack())
    x, streams = sample(), [MODULE.Stream(DEVICE) for _ in range(2)]
    with ferry.sim.check():
        outputs = []
        for stream in streams * 2:
            with MODULE.stream(stream):
                outputs.append((stream, model(x)))
        for stream, output in outputs:
            with MODULE.stream(stream):
                torch.testing.assert_close(output.cpu(), reference(x))


def test_resident_weights_are_ready_on_any_stream():
    with ferry.sim.check():
        model, reference = offloaded(Stack(), 8)
        x = torch.ones(2, WIDTH)
        with MODULE.stream(MODULE.Stream(DEVICE)):
            torch.testing.assert_close(model(torch.ones_like(x, device=DEVICE)).cpu(), reference(x))


def test_a_new_model_does_not_take_slots_that_are_still_read():
    x = sample().to(DEVICE)
    with ferry.sim.check():
        outputs = []
        for _ in range(2):
            model, reference = offloaded(Stack())
            outputs.append((model.layers[7](x), reference))
            del model
            allocated()
        for output, reference in outputs:
            torch.testing.assert_close(output.cpu(), reference.layers[7](x.cpu()))


def test_a_write_waits_for_the_copies_that_read_the_weight():
    model, reference = offloaded(Stack())
    x = sample()
    with ferry.sim.check():
        output = model(x)
        for layer in model.layers:
            layer.linear.weight.copy_(torch.zeros(WIDTH, WIDTH))
        torch.testing.assert_close(output.cpu(), reference(x))


def test_threads_take_turns_with_a_single_slot():
    class Slow(Layer):
        def forward(self, x):
            time.sleep(0.001)
            return super().forward(x)

    before = allocated()
    model, reference = offloaded(Stack(layer=Slow), 1)
    MODULE.reset_peak_memory_stats(DEVICE)
    start = threading.Barrier(3)

    def run(order):
        start.wait()
        with torch.no_grad(), MODULE.stream(MODULE.Stream(DEVICE)):
            assert_agree(model, reference, order=order)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, [None, range(7, -1, -1), [3, 1, 4, 1, 5]]))
    assert MODULE.max_memory_allocated(DEVICE) - before < 2 * BLOCK


@pytest.mark.parametrize(
    "stage",
    [
        lambda: Stack(4),
        lambda: nn.Sequential(Stack(2), Stack(2)),
        lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))),
    ],
)
def test_nested_lists_are_split_into_their_layers(stage):
    model, reference = offloaded(Stack(2, stage))
    assert_agree(model, reference)
    x = sample().to(DEVICE)
    assert counted(lambda: model(x))["h2d"] == 8


@pytest.mark.parametrize("blocks", [nn.Linear, "Linear", [nn.Linear, "Missing"]])
def test_blocks_names_smaller_modules(blocks):
    def build():
        return Stack(3, lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)))

    with pytest.raises(ValueError, match=r"'layers.0' \(Sequential\) alone needs 33,280"):
        offloaded(build(), 1)
    assert_agree(*offloaded(build(), 1, blocks=blocks))
