"""Copies hide behind compute, on the simulator's virtual clock: these times are modelled, and nothing sleeps."""

import pytest
import torch
from helpers import DEVICE, LARGE, numbers

import torchferry as ferry

BATCHES = 50


def elapsed(work):
    torch.sim.synchronize(DEVICE)
    start = ferry.sim.now()
    work()
    torch.sim.synchronize(DEVICE)
    return ferry.sim.now() - start


@pytest.fixture(params=[4, 16], ids=["one staging block", "several"])
def image(request):
    return numbers(request.param * LARGE)


@pytest.fixture
def step_ms(image):
    """Compute takes as long as one blocking copy."""
    return elapsed(lambda: image.to(DEVICE))


def over_compute(batches, step_ms, then=lambda batch: None):
    def loop():
        for batch in batches:
            ferry.sim.work(step_ms, DEVICE)
            then(batch)

    return elapsed(loop) / (BATCHES * step_ms)


def test_plain_loops_take_twice_the_compute(image, step_ms):
    resident = image.to(DEVICE)
    assert over_compute((image.to(DEVICE) for _ in range(BATCHES)), step_ms) == pytest.approx(2, abs=0.05)
    assert over_compute([resident] * BATCHES, step_ms, torch.Tensor.cpu) == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("thread", [None, True, False])
@pytest.mark.parametrize("pinned", [False, True])
def test_prefetch_hides_uploads(image, step_ms, thread, pinned):
    source = [image.pin_memory() if pinned else image] * BATCHES
    assert 1 <= over_compute(ferry.prefetch(source, DEVICE, thread=thread), step_ms) <= 1.05


def test_sink_hides_downloads(image, step_ms):
    resident = image.to(DEVICE)

    def loop():
        with ferry.Sink(lambda _: None) as sink:
            for _ in range(BATCHES):
                ferry.sim.work(step_ms, DEVICE)
                sink.put(resident)

    assert 1 < elapsed(loop) / (BATCHES * step_ms) <= 1.05
