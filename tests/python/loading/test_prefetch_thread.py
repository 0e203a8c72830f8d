"""The source sees on the prefetch thread what it would see on the caller's."""

import contextvars
import multiprocessing
import threading

import pytest
import torch
from helpers import DEVICE, numbers, run_script
from torch.profiler import ProfilerActivity, profile, record_function

import torchferry as ferry


def test_the_default_device_autocast_and_context_variables():
    scale = contextvars.ContextVar("scale", default=1)
    scale.set(2)

    def source():
        square = torch.ones(2, 2, device="cpu")
        yield torch.empty(1).device, (square @ square).dtype, scale.get()

    with torch.device("meta"), torch.autocast("cpu", dtype=torch.float16):
        assert (
            list(ferry.prefetch(source(), DEVICE, thread=True))
            == list(source())
            == [(torch.device("meta"), torch.float16, 2)]
        )


def test_autocast_does_not_keep_the_cast_of_a_weight_that_changes():
    weight = torch.ones(1, 1, requires_grad=True)

    def source():
        for _ in range(3):
            yield (weight @ weight).item()
            weight.data += 1

    with torch.autocast("cpu"):
        assert list(ferry.prefetch(source(), DEVICE, thread=True)) == [1, 4, 9]


def named_steps(count):
    for step in range(count):
        with record_function(f"step {step}"):
            batch = numbers().neg()
        yield batch


def test_a_profile_shows_the_threads_work_on_a_row_of_its_own():
    with profile(activities=[ProfilerActivity.CPU]) as recorded, record_function("loop"):
        list(ferry.prefetch(named_steps(3), DEVICE, thread=True))
    events = {event.name: event for event in recorded.events()}
    assert {"step 0", "step 2", "aten::neg", "ferry::upload"} <= set(events)
    loop, step = events["loop"], events["step 2"]
    assert step.thread != loop.thread
    assert loop.time_range.start < step.time_range.start <= step.time_range.end < loop.time_range.end


def test_a_profile_may_start_and_stop_within_an_epoch():
    inside, go_on = threading.Event(), threading.Event()

    def source():
        yield from named_steps(8)
        with record_function("open when the profile stops"):
            inside.set()
            go_on.wait(60)
        yield numbers()

    batches = iter(ferry.prefetch(source(), DEVICE, thread=True))
    next(batches)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        for _ in range(7):
            next(batches)
        assert inside.wait(60)
    go_on.set()
    assert len(list(batches)) == 1
    names = {event.name for event in recorded.events()}
    assert "step 6" in names and not names & {"step 0", "open when the profile stops"}


@pytest.mark.subprocess
def test_threads_are_real_ones_under_gevent():
    pytest.importorskip("gevent")
    finished = run_script(
        """
        from gevent import monkey
        monkey.patch_thread()
        with ferry.Sink(print) as sink:
            for batch in ferry.prefetch([torch.ones(1)], "sim:0", thread=True):
                sink.put(batch)
    """,
        timeout=100,
    )
    assert finished.stdout == "tensor([1.])\n", finished.stderr


def exit_code_of_a_child():
    child = multiprocessing.get_context("fork").Process(target=threading.current_thread)
    threading.current_thread()  # as logging does; it has Python adopt a thread that it did not start
    child.start()
    child.join()
    return child.exitcode


def test_a_process_that_is_forked_from_a_source_or_a_write_exits_cleanly():
    codes = list(ferry.prefetch((exit_code_of_a_child() for _ in range(1)), DEVICE, thread=True))
    with ferry.Sink(lambda _: codes.append(exit_code_of_a_child())) as sink:
        sink.put(None)
    assert codes == [0, 0]
