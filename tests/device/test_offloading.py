import copy
import gc

import pytest
import torch
from batches import Reader, assert_arrived, assert_values, cloned, make, placed

import torchferry as ferry

BLOCKS = 8
WEIGHT_ELEMENTS = 1 << 17
BUDGET = 3 * (4 * WEIGHT_ELEMENTS + 4096)  # three blocks


class Block(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read
        self.weight = torch.nn.Parameter(torch.rand(WEIGHT_ELEMENTS))
        self.bias = torch.nn.Parameter(torch.rand(33))

    def forward(self):
        return self.read([self.weight, self.bias])


class Model(torch.nn.Module):
    """Its forward returns a reader of the weights of each block that it calls."""

    def __init__(self, read=Reader):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(read) for _ in range(BLOCKS))
        self.expected = [cloned([block.weight.detach(), block.bias.detach()]) for block in self.blocks]

    def forward(self, order=range(BLOCKS)):
        return [self.blocks[index]() for index in order]

    def assert_read(self, readers, order=range(BLOCKS)):
        for reader, index in zip(readers, order, strict=True):
            reader.assert_saw(self.expected[index])


@pytest.fixture
def offloaded(device):
    """Makes offloaded models, and restores them at the end."""
    models = []

    def offload():
        models.append(ferry.offload(Model(), device, budget=BUDGET))
        return models[-1]

    with torch.no_grad():
        yield offload
    for model in models:
        ferry.restore(model)


def test_a_block_is_ordered_after_its_weights(machine, offloaded):
    model = offloaded()
    for stream in (machine.current_stream(), machine.new_stream()):
        with machine.on(stream), machine.slow_link():
            readers = model()
        model.assert_read(readers)


def test_a_slot_is_not_refilled_while_queued_work_reads_it(machine, offloaded):
    """Note [Reusing a slot]."""
    model = offloaded()
    with machine.busy(may_wait=True):
        readers = model()
        for stream in machine.engine_streams:
            stream.synchronize()
    model.assert_read(readers)


@pytest.mark.counts_memory
def test_a_warm_forward_does_not_wait_and_stays_in_its_budget(machine, device, offloaded):
    before = machine.module.memory_allocated(device)
    machine.module.reset_peak_memory_stats(device)
    model = offloaded()
    machine.warm_up(model)
    with machine.busy():
        readers = model()
    model.assert_read(readers)
    rounding = 512 * 2 * BLOCKS  # the allocator's, for each tensor
    assert machine.module.max_memory_allocated(device) - before <= BUDGET + rounding


@pytest.mark.only_on("sim", "standin")
def test_a_block_is_one_copy_from_pinned_memory(machine, offloaded):
    model = offloaded()
    machine.warm_up(model)
    with machine.counting() as calls:
        model()
    assert 0 < calls["h2d"] <= BLOCKS + 3  # and those that are loaded ahead
    assert calls["host_waits"] == calls["pageable"] == calls["device_allocs"] == 0


def test_the_order_of_calls_may_change(machine, offloaded):
    model = offloaded()
    orders = [range(BLOCKS), range(BLOCKS), [6, 2, 2, 7, 0], range(BLOCKS)[::-1]]
    with machine.busy():
        passes = [model(order) for order in orders]
    for readers, order in zip(passes, orders, strict=True):
        model.assert_read(readers, order)


def test_forwards_on_two_streams_share_the_slots(machine, offloaded):
    model = offloaded()
    with machine.busy(may_wait=True):
        first = model()
        with machine.on_new_stream():
            model.assert_read(model())
    model.assert_read(first)


def test_an_upload_does_not_queue_behind_the_weights(machine, device, offloaded):
    model, values = offloaded(), make("large-pinned")
    machine.warm_up(lambda: (model(), ferry.to(values, device)))
    with machine.busy():
        model()
        moved = ferry.to(values, device)
    assert_arrived(moved, values, device)


def test_new_weights_do_not_reach_a_forward_that_was_queued_before(machine, offloaded):
    model, newer = offloaded(), Model()
    with machine.busy(may_wait=True):
        earlier = model()
        model.load_state_dict(newer.state_dict())
    model.assert_read(earlier)
    newer.assert_read(model())


def offload_without_pinning(model, device):
    """A driver may wait for a stall when it pins or unpins memory."""
    return ferry.offload(model, device, budget=BUDGET, checkpoint=copy.deepcopy(model.state_dict()))


@pytest.mark.usefixtures("empty_pools", "empty_staging")
def test_the_slots_of_a_dropped_model_are_not_reused_while_queued_work_reads_them(machine, device, offloaded):
    """A read outside a forward starts no further load, so nothing on the weight stream waits for it."""
    model = offload_without_pinning(Model(), device)
    expected = model.expected[BLOCKS // 2][:1]
    with machine.busy():
        read = model.blocks[BLOCKS // 2].weight.clone()
        del model
        gc.collect()
        for stream in machine.engine_streams:
            with machine.on(stream):
                torch.zeros(BUDGET, dtype=torch.uint8, device=device)
    assert_values([read], expected)


def test_restore_brings_the_weights_home_while_a_forward_is_queued(machine, offloaded):
    model = offloaded()
    with machine.busy(may_wait=True):
        readers = model()
        ferry.restore(model)
        assert_arrived(list(model.parameters()), [values for block in model.expected for values in block], "cpu")
    model.assert_read(readers)


@pytest.mark.usefixtures("empty_pools")
def test_slots_do_not_take_memory_that_queued_work_reads(machine, device, offloaded):
    values = [torch.rand(BUDGET // 4)]
    resident = placed(values, device)
    with machine.busy(may_wait=True):
        reader = Reader(resident)
        del resident
        model = offload_without_pinning(Model(), device)
        with machine.on_new_stream():
            model.assert_read(model())
    reader.assert_saw(values)


def test_real_layers_give_what_they_give_when_resident(machine, device):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(BLOCKS)))
    inputs = [torch.rand(32, 256) for _ in range(3)]
    with torch.no_grad():
        model.to(device)
        expected = [model(batch).cpu() for batch in placed(inputs, device)]
        ferry.offload(model.cpu(), device, budget=3 * 257 * 256 * 4)
        with machine.busy():
            outputs = [model(batch) for batch in inputs]
    torch.testing.assert_close(placed(outputs, "cpu"), expected)
    ferry.restore(model)


def test_a_write_to_a_held_state_dict_does_not_reach_a_forward_that_was_queued_before(machine, offloaded):
    """Note [Shared weights]."""
    model, newer = offloaded(), Model()
    with machine.busy(may_wait=True):
        first = model()
        state = model.state_dict()
        for tensor in state.values():
            tensor.neg_()
    for tensor in state.values():
        tensor.neg_()
    with machine.busy(may_wait=True):
        second = model()
        for tensor, values in zip(state.values(), newer.state_dict().values(), strict=True):
            tensor.copy_(values)
    model.assert_read(first)
    model.assert_read(second)
    newer.assert_read(model())


def test_weights_stream_from_a_file(machine, device, tmp_path):
    saved = Model()
    torch.save(saved.state_dict(), tmp_path / "weights.pt")
    model = ferry.offload(Model().to("meta"), device, budget=BUDGET, checkpoint=tmp_path / "weights.pt")
    with torch.no_grad(), machine.busy(may_wait=True):
        passes = [model(), model()]
    for readers in passes:
        saved.assert_read(readers)
    ferry.restore(model)
