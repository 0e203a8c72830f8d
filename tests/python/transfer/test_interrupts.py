"""Interrupts, and calls from within calls."""

import os
import signal

import pytest
import torch
from helpers import DEVICE, LARGE, assert_holds, mixed, numbers, run_script
from torch.utils._python_dispatch import TorchDispatchMode

import torchferry as ferry


class Calls:
    """Runs `action` in the middle of the move that it is part of."""

    def __init__(self, action):
        self.action = action

    def __deepcopy__(self, memo):
        return self

    def to(self, device):
        self.action()


def test_a_transfer_survives_ctrl_c_in_its_result():
    actions = iter([lambda: signal.raise_signal(signal.SIGINT), lambda: None])
    earlier = []
    transfer = ferry.to_async([Calls(lambda: earlier.append(1)), Calls(lambda: next(actions)()), mixed(3)], DEVICE)
    with pytest.raises(KeyboardInterrupt):
        transfer.result()
    assert_holds(transfer.result()[2], 3, DEVICE)
    assert earlier == [1] and transfer.result() is transfer.result()


def test_a_transfer_survives_a_passing_lack_of_memory_and_a_change_of_stream():
    values = [numbers(LARGE, 1), *(numbers(5, seed).double() for seed in range(9))]
    transfer = ferry.to_async(values, DEVICE, dtype=torch.double)
    torch.sim.empty_cache()
    ferry.sim.set_memory_limit(torch.sim.memory_reserved(DEVICE) + (1 << 20), DEVICE)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            transfer.result()
    finally:
        ferry.sim.set_memory_limit(None, DEVICE)
    with ferry.sim.check(), torch.sim.stream(torch.sim.Stream(DEVICE)):
        assert all(torch.equal(got.cpu(), one.double()) for got, one in zip(transfer.result(), values, strict=True))


def test_calls_from_within_a_result_do_not_deadlock():
    def look():
        transfer.done()
        with pytest.raises(RuntimeError, match="making that result"):
            transfer.result()

    transfer = ferry.to_async([Calls(look), numbers()], DEVICE)
    assert torch.equal(transfer.result()[1].cpu(), numbers())


def test_a_source_that_asks_its_own_prefetcher_for_a_batch_gets_an_error():
    def source():
        with pytest.raises(RuntimeError, match="was fetching it"):
            next(batches)
        refused.append(True)
        yield numbers()

    refused, batches = [], iter(ferry.prefetch(source(), DEVICE, thread=False))
    list(batches)
    assert refused


def test_the_takers_modes_do_not_reach_the_engines_operators():
    class Refuses(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    transfer = ferry.to_async([numbers(), numbers(), numbers(LARGE)], DEVICE, dtype=torch.double)
    with torch.inference_mode(), Refuses():
        moved = transfer.result()
    assert not any(tensor.is_inference() for tensor in moved) and moved[2][-1] == LARGE


def test_a_put_within_a_put_is_accepted():
    written = []
    with ferry.Sink(lambda obj, name: written.append(name), depth=1) as sink:
        sink.put(Calls(lambda: sink.put(numbers(), "inner")), "outer")
    assert written == ["inner", "outer"]


def test_a_put_that_ctrl_c_interrupts_is_not_accepted():
    class Interrupts(list):
        pass

    # The signal is sent from C, so no Python code runs its handler before the engine looks.
    ferry.register(Interrupts, lambda _: (map(os.kill, [os.getpid()], [signal.SIGINT]), None), list)
    written = []
    with ferry.Sink(written.append) as sink, pytest.raises(KeyboardInterrupt):
        sink.put(Interrupts())
    assert written == []


def test_a_write_whose_body_would_not_run_is_refused():
    async def coroutine(obj):
        pass

    def generator(obj):
        yield

    for write in (coroutine, generator):
        with pytest.raises(TypeError, match="would not run"):
            ferry.Sink(write)
    with pytest.raises(TypeError, match="coroutine"), ferry.Sink(lambda obj: coroutine(obj)) as sink:
        sink.put(1)


@pytest.mark.subprocess
def test_late_puts_are_written():
    finished = run_script(
        """
        import multiprocessing

        def chain():
            last = ferry.Sink(lambda step: (time.sleep(0.05), print(step, flush=True)))
            first = ferry.Sink(lambda step: (time.sleep(0.02), last.put(step)))
            for step in range(3):
                first.put(step)

        child = multiprocessing.get_context("fork").Process(target=chain)
        child.start(), child.join()

        class Meter:
            def __del__(self, sink=ferry.Sink(print)):
                sink.put("at the very end")

        meter = Meter()
    """,
        timeout=100,
    )
    assert finished.stdout == "0\n1\n2\nat the very end\n", finished.stderr
