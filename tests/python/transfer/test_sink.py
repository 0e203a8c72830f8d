import sys
import threading
import types

import pytest
import torch
from helpers import DEVICE, allocated, assert_holds, counted, eventually, mixed, numbers, refilled

import torchferry as ferry
from torchferry.sim._testing import busy


def test_put_does_not_wait_and_writes_come_in_order_on_another_thread():
    residents, written = [ferry.to(mixed(seed), DEVICE) for seed in range(3)], []
    with ferry.Sink(lambda *args: written.append((*args, threading.get_ident()))) as sink, busy(DEVICE):
        for seed, resident in enumerate(residents):
            sink.put(resident, seed)
        assert not written
    assert [seed for _, seed, _ in written] == [0, 1, 2]
    for batch, seed, thread in written:
        assert_holds(batch, seed, "cpu")
        assert thread != threading.get_ident()


def test_cpu_leaves_and_containers_are_snapshotted():
    gate, written, names = threading.Event(), [], []
    with ferry.Sink(lambda batch: gate.wait(20) and written.append(batch)) as sink:
        for seed, batch in enumerate(refilled(3)):
            names[:] = [seed]
            sink.put((batch, names))
        gate.set()
    for seed, (batch, its_names) in enumerate(written):
        assert_holds(batch, seed)
        assert its_names == [seed]
    assert len(written) == 3


def test_a_mapping_that_cannot_be_copied_gets_a_warning():
    with ferry.Sink(lambda _: None) as sink, pytest.warns(UserWarning, match="snapshot of the mappingproxy"):
        sink.put({"view": types.MappingProxyType({"step": 1})})


def test_options_and_modes_reach_the_write():
    written, kept = [], numbers().to(DEVICE)
    sink = ferry.Sink(lambda batch: written.append((batch, torch.is_grad_enabled())), dtype=torch.half, skip_keys="raw")
    with torch.no_grad():
        sink.put({"x": kept, "raw": kept})
    sink.flush()
    ((batch, grad),) = written
    assert batch["x"].dtype == torch.half and torch.equal(batch["raw"], kept) and not grad


def test_put_waits_at_its_depth():
    gate, accepted = threading.Event(), []
    with ferry.Sink(lambda _: gate.wait(20), depth=2) as sink:
        feeder = threading.Thread(target=lambda: [accepted.append(sink.put(index)) for index in range(3)])
        feeder.start()
        eventually(lambda: len(accepted) == 2)
        feeder.join(0.1)
        assert len(accepted) == 2
        gate.set()
        feeder.join()
    assert len(accepted) == 3


def test_a_failed_write_hides_neither_its_own_cause_nor_the_loops_error():
    def write(value):
        try:
            return 1 / value
        finally:
            raise OSError("in the write")

    with pytest.raises(OSError, match="in the write") as raised, ferry.Sink(write) as sink:
        sink.put(0)
        raise KeyError("in the loop")
    cause = raised.value.__context__
    assert (type(cause), type(cause.__context__)) == (ZeroDivisionError, KeyError)


def test_a_failure_is_raised_once_and_later_writes_still_run():
    gate, written = threading.Event(), []
    sink = ferry.Sink(lambda value: gate.wait(20) and written.append(1 / value))
    for value in (0, 2, 0):
        sink.put(value)
    gate.set()
    with pytest.raises(ZeroDivisionError, match=r"item 0.*1 later writes failed too: items 2"):
        sink.flush()
    sink.put(4)
    sink.close()
    sink.close()
    assert written == [0.5, 0.25]
    with pytest.raises(RuntimeError, match="closed"):
        sink.put(1)


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), KeyError("row"), ValueError("bad row")])
def test_an_error_names_its_item_and_keeps_its_type(error):
    def write(rows, shard):
        if shard == "shard-2":
            raise error

    with pytest.raises(type(error)) as raised, ferry.Sink(write) as sink:
        for index in range(3):
            sink.put(numbers().to(DEVICE), f"shard-{index}")
    assert "item 2, whose args were 'shard-2'" in str([raised.value, getattr(raised.value, "__notes__", None)])


def test_a_tensor_that_needs_grad_is_detached_and_the_loop_does_not_wait():
    written, weight = [], numbers().to(DEVICE).requires_grad_()
    with ferry.Sink(lambda batch: written.append((batch, torch.is_grad_enabled()))) as sink, counted() as calls:
        sink.put([(weight * 2).sum(), torch.nn.Parameter(weight), numbers().requires_grad_()])
    ((tensors, grad),) = written
    assert calls["host_waits"] == 0 and grad and tensors[0].item() == 42
    assert not any(tensor.requires_grad for tensor in tensors)


def test_snapshots_past_a_share_of_the_free_memory_are_downloaded_at_once():
    state, written = numbers(1 << 19).to(DEVICE), []
    torch.sim.empty_cache()
    ferry.sim.set_memory_limit(torch.sim.memory_reserved(DEVICE) + (100 << 20), DEVICE)
    try:
        with ferry.Sink(written.append, depth=8) as sink, busy(DEVICE, may_wait=True):
            before = allocated()
            with counted() as early:
                for _ in range(2):
                    sink.put(state)
            assert early["host_waits"] == 0 and allocated() - before == 2 * state.nbytes
            with counted() as late:
                sink.put(state.repeat(2))
            assert late["host_waits"] > 0 and allocated() - before <= 2 * state.nbytes
    finally:
        ferry.sim.set_memory_limit(None, DEVICE)
    assert [len(tensor) >> 19 for tensor in written] == [1, 1, 2] and torch.equal(written[2][1 << 19 :], state.cpu())


def test_a_put_that_raises_has_accepted_nothing():
    written, cycle = [], []
    cycle.append(cycle)
    with ferry.Sink(lambda value: written.append(1 / value), depth=1) as sink:
        with pytest.raises(ValueError, match="cycle"):
            sink.put(cycle)
        sink.put(0)
        with pytest.raises(ZeroDivisionError):
            sink.put(1)
    assert written == []


def test_a_dropped_sink_still_writes_and_reports(monkeypatch):
    gate, written, reports = threading.Event(), [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    sink = ferry.Sink(lambda value: gate.wait(20) and written.append(1 / value))
    sink.put(0)
    sink.put(2)
    del sink
    gate.set()
    eventually(lambda: written == [0.5])
    assert reports == [ZeroDivisionError]


def test_a_write_that_would_wait_for_itself_is_an_error():
    sink = ferry.Sink(lambda _: sink.flush())
    sink.put(None)
    with pytest.raises(RuntimeError, match="same sink"):
        sink.close()


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="callable"):
        ferry.Sink("predictions.pt")
    with pytest.raises(ValueError, match="depth"):
        ferry.Sink(print, depth=0)


def test_flush_is_not_starved_by_another_producer():
    stop, written = threading.Event(), []
    sink = ferry.Sink(lambda value: stop.wait(0.002) or written.append(value))
    feeder = threading.Thread(target=lambda: [sink.put("other") for _ in iter(stop.is_set, True)])
    feeder.start()
    sink.put("mine")
    sink.flush()
    assert "mine" in written
    stop.set()
    feeder.join()
    sink.close()


def test_a_put_that_a_close_overtakes_is_refused():
    class Closes:
        def to(self, device):
            sink.close()

    written = []
    sink = ferry.Sink(written.append)
    with pytest.raises(RuntimeError, match="closed"):
        sink.put(Closes())
    sink.flush()
    assert written == []
