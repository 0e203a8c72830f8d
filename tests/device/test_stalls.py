"""The other tests show nothing unless their stalls last, so these check that a spoiled one is noticed."""

import itertools
import time

import pytest
import torch
from pauses import pausing_for

LARGE = 64 << 20  # bytes: more than any gap in the memory that is still reserved


@pytest.fixture
def run(machine):
    """Runs a function as a test, apart from the test that calls it."""

    def run(test):
        try:
            machine.run(test)
        finally:
            machine.run(lambda: None)  # which forgets the stalls that were spoiled on purpose

    return run


def test_a_wait_fails_a_stall_that_allows_none(machine, run):
    def test():
        with machine.busy():
            machine.current_stream().synchronize()

    with pytest.raises((AssertionError, pytest.fail.Exception), match="the host waited for the device"):
        run(test)


@pytest.mark.usefixtures("empty_pools")
def test_a_test_that_allocates_in_every_stall_fails(machine, device, run):
    kept = []

    def test():
        with machine.busy(may_wait=True):
            kept.append(torch.empty(LARGE, dtype=torch.uint8, device=device))

    with pytest.raises(pytest.fail.Exception, match="allocated device memory"):
        run(test)


@pytest.mark.usefixtures("empty_pools")
def test_a_test_that_has_grown_a_pool_runs_again(machine, device, run):
    attempts = []

    def test():
        with machine.on_new_stream() as stream, machine.busy(may_wait=True):
            torch.empty(LARGE, dtype=torch.uint8, device=device)
        attempts.append(stream)

    run(test)
    assert attempts == [attempts[0]] * 2


@pytest.mark.only_on("gpu")
def test_a_stall_that_runs_out_fails_even_if_it_allows_a_wait(machine, run):
    def test():
        with machine.busy(may_wait=True):
            while not machine.current_stream().query():
                time.sleep(0.001)

    with pytest.raises(pytest.fail.Exception, match="ran out"):
        run(test)


def test_one_long_call_is_a_pause_and_many_short_ones_are_not(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "perf_counter", clock.__next__)
    with pausing_for(100) as outer:
        with pausing_for(100) as slow:
            for _ in range(1000):
                next(clock)
        assert not slow() and not outer()
        with pausing_for(100) as blocked:
            sum(itertools.islice(clock, 200))
    assert blocked() and outer()
