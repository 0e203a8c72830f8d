"""A failure anywhere raises what it should, leaks nothing, leaves nothing waiting, and spoils no later forward."""

import copy
import itertools
import linecache
import signal
import sys
import threading
import time
from functools import partial

import pytest
import torch
from helpers import TYPE
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, allocated, assert_agree, offloaded, on_meta, sample

import torchferry as ferry
from torchferry.sim._testing import Fault, failing

# On cuda an allocation can be made to fail only behind torch's caches, which these small models never get past.
KINDS = list(Fault.__members__.values()) if TYPE == "sim" else [Fault.COPY]
FAULTS = pytest.mark.parametrize("fault", KINDS, ids=lambda fault: fault.name)


class LeavesAView(Layer):
    def forward(self, x):
        rows = [self.linear.weight[:2]]
        return {"sum": super().forward(x), "rows": rows}


class Gathers(Stack):
    def __init__(self):
        super().__init__(4, LeavesAView)

    def forward(self, x):
        outputs = [layer(x) for layer in self.layers]
        return sum(output["sum"] + output["rows"][0] for output in outputs)


def fails_as_injected(fault, nth, work):
    """None once `work` makes fewer than `nth` such calls, and else whether it raised."""
    error = None
    with failing(fault, nth) as fired:
        try:
            work()
        except RuntimeError as caught:
            error = (isinstance(caught, torch.OutOfMemoryError), str(caught))
    if error is not None:
        assert fired() and error[0] == ("alloc" in fault.name.lower()) and "inject" in error[1].lower(), error
    return error is not None if fired() else None


@FAULTS
@pytest.mark.parametrize("source", ["host", "disk"])
def test_a_failure_at_each_point_of_a_forward(fault, source):
    reference, x = Gathers(), sample()
    expected = reference(x)
    model, checkpoint = (
        (copy.deepcopy(reference), None) if source == "host" else (on_meta(Gathers), reference.state_dict())
    )
    baseline = allocated()
    ferry.offload(model, DEVICE, budget=2 * BLOCK, checkpoint=checkpoint)
    before, raised = allocated(), 0
    for nth in itertools.count(1):
        ferry.set_staging_limit((128 << 20) - nth)  # drops the staging blocks, so that each forward pins anew
        outcome = fails_as_injected(fault, nth, lambda: torch.testing.assert_close(model(x).cpu(), expected))
        assert_agree(model, reference, x, runs=1)
        assert allocated() == before
        if outcome is None:
            break
        raised += outcome
    assert nth > 1 and (raised == 0 if fault.name == "PINNED_ALLOCATION" else raised > 0)  # staging tries again
    ferry.restore(model)  # it refuses while a loan is open, and waits for every load
    ferry.set_staging_limit(128 << 20)
    assert allocated() == baseline


@FAULTS
def test_a_failure_at_each_point_of_offload_leaves_the_model_as_it_was(fault, small_slabs):
    model = Stack(5)
    model.register_buffer("steps", torch.ones(3))
    reference, before = copy.deepcopy(model), allocated()
    for nth in itertools.count(1):
        outcome = fails_as_injected(fault, nth, lambda: ferry.offload(model, DEVICE, budget=3 * BLOCK + 512))
        assert_agree(model, reference, runs=1)
        if not outcome:
            ferry.restore(model)
        assert all(weight.requires_grad for weight in model.parameters())
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
        assert allocated() == before
        if outcome is None:
            break
    assert nth > 1


def test_a_restore_that_fails_can_be_called_again():
    model, reference = offloaded(Stack(), 4)
    assert fails_as_injected(Fault.COPY, 2, lambda: ferry.restore(model))
    torch.testing.assert_close(ferry.restore(model).state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_that_raises_leaves_the_next_one_right(error):
    def fail(*_):
        raise error

    model, reference = offloaded(Stack(), 1)
    before = allocated()
    with model.layers[4].linear.register_forward_hook(fail), pytest.raises(error):
        model(sample())
    assert_agree(model, reference)
    assert allocated() == before


def interrupted_at(nth, work):
    """Raises KeyboardInterrupt before the `nth` line that `work` runs in the offload package, if there is one."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if "_offload/" not in frame.f_code.co_filename:
            return None
        # A `with` line is traced again just before its exit, where Python lets no signal in.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        if event == "line" and not is_with and next(lines) == nth:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize(("act", "step"), [("forward", 7), ("restore", 1), ("offload", 13)])
def test_ctrl_c_between_any_two_lines_loses_no_weight(act, step):
    for nth in itertools.count(1, step):
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
        model[3].weight = torch.nn.Parameter(model[2].weight.data)
        model.register_buffer("steps", torch.ones(3))
        expected = copy.deepcopy(model).state_dict()
        place = partial(ferry.offload, model, DEVICE, budget=2 * BLOCK)
        if act != "offload":
            place()
        work = {"forward": partial(model, sample()), "restore": partial(ferry.restore, model), "offload": place}[act]
        was_interrupted = interrupted_at(nth, work)
        if act == "forward":
            expected = {name: -values for name, values in expected.items()}
            model.load_state_dict(expected)
        torch.testing.assert_close(ferry.restore(model).state_dict(), expected, rtol=0, atol=0)
        assert model[3].weight.data_ptr() == model[2].weight.data_ptr()
        assert all(type(weight) is torch.nn.Parameter and not vars(weight) for weight in model.parameters())
        if not was_interrupted:
            break
    assert nth > 50


def test_ctrl_c_interrupts_the_wait_for_a_stuck_disk():
    class Stuck(dict):
        def __getitem__(self, name):
            if is_armed.is_set():
                is_armed.clear()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                is_freed.wait(30)
            return super().__getitem__(name)

    reference, is_armed, is_freed = Stack(), threading.Event(), threading.Event()
    model = ferry.offload(on_meta(Stack), DEVICE, budget=2 * BLOCK, checkpoint=Stuck(reference.state_dict()))
    is_armed.set()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        model(sample())
    assert time.monotonic() - start < 30
    is_freed.set()
    assert_agree(model, reference)
