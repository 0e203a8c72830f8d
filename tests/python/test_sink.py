import sys
import threading

import pytest
import torch
from support import DEVICE, assert_holds, eventually, mixed, numbers, refilled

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


def test_options_and_modes_reach_the_write():
    written, kept = [], numbers().to(DEVICE)
    sink = ferry.Sink(lambda batch: written.append((batch, torch.is_grad_enabled())), dtype=torch.half, skip_keys="raw")
    with torch.no_grad():
        sink.put({"x": kept, "raw": kept})
    sink.flush()
    ((batch, grad),) = written
    assert batch["x"].dtype == torch.half and batch["raw"] is kept and not grad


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


def test_a_failure_is_raised_once_and_later_writes_still_run():
    gate, written = threading.Event(), []
    sink = ferry.Sink(lambda value: gate.wait(20) and written.append(1 / value))
    for value in (0, 2, 0):
        sink.put(value)
    gate.set()
    with pytest.raises(ZeroDivisionError, match="1 later"):
        sink.flush()
    sink.put(4)
    sink.close()
    sink.close()
    assert written == [0.5, 0.25]
    with pytest.raises(RuntimeError, match="closed"):
        sink.put(1)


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
