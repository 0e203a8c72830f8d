import threading

import pytest
import torch
from batches import assert_arrived, assert_values, cloned, every_size, make, overwrite, placed

import torchferry as ferry


@every_size
def test_puts_do_not_wait_for_compute_and_are_written_in_order(machine, device, kind):
    batches, written = [make(kind) for _ in range(3)], []
    residents, state = [placed(values, device) for values in batches], placed(make(kind), device)
    machine.warm_up(lambda: [transfer.result() for transfer in [ferry.to_async(state, "cpu") for _ in batches]])
    with ferry.Sink(lambda moved, step: written.append((step, moved))) as sink, machine.busy():
        for step, resident in enumerate(residents):
            overwrite(state, resident)
            sink.put(state, step)
        assert not written
    assert [step for step, _ in written] == [0, 1, 2]
    for step, moved in written:
        assert_arrived(moved, batches[step], "cpu")


def test_leaves_on_either_side_are_snapshots(machine, device):
    values, counters, written = make(), make("few"), []
    state = placed(values, device) + cloned(counters)
    newer = placed(make(), device) + make("few")
    with ferry.Sink(written.extend) as sink, machine.slow_link():
        sink.put(state)
        overwrite(state, newer)
        machine.current_stream().synchronize()
    assert_arrived(written, values + counters, "cpu")


def test_put_waits_at_the_depth(device):
    disk, resident = threading.Event(), placed(make("one"), device)
    with ferry.Sink(lambda moved: disk.wait(30), depth=2) as sink:
        sink.put(resident)
        sink.put(resident)
        threading.Timer(0.1, disk.set).start()
        sink.put(resident)
        assert disk.is_set()


def test_flush_raises_a_failed_write_and_later_ones_still_run(device):
    values, written, both_put = make(), [], threading.Event()

    def write(moved, fails):
        if both_put.wait(30) and fails:
            raise OSError("disk full")
        written.extend(moved)

    with ferry.Sink(write) as sink:
        for fails in (True, False):
            sink.put(placed(values, device), fails)
        both_put.set()
        with pytest.raises(OSError, match="disk full"):
            sink.flush()
    assert_values(written, values)


def test_dtype_halves_a_checkpoint(device):
    values, written = make("large"), []
    with ferry.Sink(written.extend, dtype=torch.bfloat16) as sink:
        sink.put(placed(values, device))
    assert_arrived(written, [tensor.bfloat16() for tensor in values], "cpu")
