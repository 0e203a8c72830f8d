import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torchferry import sim

BATCH = torch.zeros(1000, dtype=torch.uint8)  # One millisecond on the link below.


@pytest.fixture
def elapsed():
    """A function that waits for the device and gives the virtual time since the start of the test."""
    sim.configure(bandwidth=1e6, latency=0, operator_cost=0)
    start = sim.now()

    def measure():
        torch.sim.synchronize()
        return pytest.approx(sim.now() - start)

    return measure


def test_a_plain_loop_adds_copies_to_compute(elapsed):
    for _ in range(10):
        BATCH.to("sim")
        sim.work(1)
    assert elapsed() == 20


def test_a_side_stream_hides_all_copies_but_the_first(elapsed):
    side = torch.sim.Stream()
    for _ in range(10):
        with torch.sim.stream(side):
            BATCH.to("sim", non_blocking=True)
        torch.sim.current_stream().wait_stream(side)
        sim.work(1)
    assert elapsed() == 11


def test_streams_share_a_link_and_directions_do_not(elapsed):
    for _ in range(3):
        with torch.sim.stream(torch.sim.Stream()):
            BATCH.to("sim", non_blocking=True)
    torch.empty_like(BATCH, device="sim").to("cpu", non_blocking=True)
    assert elapsed() == 3


def test_a_copy_that_waits_for_compute_leaves_the_link_free(elapsed):
    sim.work(5)
    BATCH.to("sim", non_blocking=True)
    with torch.sim.stream(torch.sim.Stream()):
        BATCH.to("sim", non_blocking=True)
    assert elapsed() == 6


def test_each_thread_has_its_own_clock():
    sim.work(7)
    event, start, seen = torch.sim.current_stream().record_event(), sim.now(), []

    def in_thread(*actions):
        thread = threading.Thread(target=lambda: [action() for action in actions])
        thread.start()
        thread.join()

    in_thread(event.synchronize, lambda: seen.append(sim.now()))
    in_thread(lambda: seen.append(sim.now()))
    assert sim.now() == start
    assert seen[0] == seen[1] >= start + 6.999


def test_an_idle_thread_cannot_queue_work_in_the_past(elapsed):
    def upload():
        with torch.sim.stream(torch.sim.Stream()):
            BATCH.to("sim", non_blocking=True)

    with ThreadPoolExecutor(1) as worker:
        worker.submit(sim.now).result()
        sim.work(1000)
        torch.sim.synchronize()
        worker.submit(upload).result()
    assert elapsed() == 1001


def test_host_work_overlaps_the_device(elapsed):
    sim.work(2)
    sim.work(3, "cpu")
    sim.work(1)
    assert elapsed() == 4


def test_events_measure_virtual_time():
    first, second = torch.sim.Event(enable_timing=True), torch.Event(enable_timing=True)
    first.record()
    sim.work(2.5)
    second.record()
    second.synchronize()
    assert first.elapsed_time(second) == pytest.approx(2.5)


def test_the_device_modules_events_measure_time():
    start, end = torch.sim.Event(enable_timing=True), torch.sim.Event(enable_timing=True)
    start.record()
    sim.work(2)
    end.record()
    end.synchronize()
    assert isinstance(start, torch.sim.Event)
    assert start.elapsed_time(end) == pytest.approx(2)
