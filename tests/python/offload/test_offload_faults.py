"""A failure anywhere raises what it should, leaks nothing, leaves nothing waiting, and spoils no later forward."""

import copy
import itertools

import pytest
import torch
from offload_models import BLOCK, DEVICE, Layer, Stack, allocated, assert_agree, offloaded, on_meta, sample
from support import TYPE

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
