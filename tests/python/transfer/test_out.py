"""What `out` accepts and refuses. The ordering is in the device tests."""

import collections
import dataclasses

import numpy
import pytest
import torch
from helpers import DEVICE, LARGE, PassesAttributesOn, counted, numbers
from torch.nn.utils.rnn import PackedSequence

import torchferry as ferry


@dataclasses.dataclass
class Target:
    boxes: torch.Tensor
    name: str


def batch(first):
    return {"x": [numbers(3, first), torch.empty(0)], "target": Target(numbers(LARGE, first), str(first))}


def test_tensors_are_matched_by_path_and_other_values_follow():
    static = ferry.to(batch(0), DEVICE)
    ferry.to(dict(reversed(batch(5).items())), DEVICE, out=static)
    assert static["x"][0].tolist() == [5, 6, 7] and static["target"].boxes[0] == 5 and static["target"].name == "5"


def test_other_values_replace_those_of_out_and_no_earlier_batch_changes():
    def make(step):
        extra = {"flag": True} if step else {}
        inner = collections.OrderedDict(x=numbers(2, step), ids=[str(step)] * step)
        return collections.UserDict(pair=[inner, step], raw=numbers(2, step), shape=(2, 3), **extra)

    first = make(0)
    static = ferry.to(first, DEVICE, skip_keys="raw")
    assert ferry.to(make(2), DEVICE, skip_keys="raw", out=static) is static
    inner, step = static["pair"]
    assert (inner["x"].tolist(), inner["ids"], step, static["flag"]) == ([2, 3], ["2", "2"], 2, True)
    assert static["raw"].is_cpu and static["raw"].tolist() == [2, 3]
    assert first["pair"][0]["ids"] == [] and first["raw"].tolist() == [0, 1]


class Tagged:
    def __init__(self, tensor, tag):
        self.tensor, self.tag = tensor, tag


ferry.register(Tagged, lambda obj: ([obj.tensor], obj.tag), lambda parts, tag: Tagged(*parts, tag))


@pytest.mark.parametrize(
    "make",
    [
        lambda x, n: (x, n, float("nan")),
        lambda x, n: (x, [numpy.array([1, n])]),
        lambda x, n: [x, *range(n)],
        lambda x, n: {"x": x} | ({"note": 1} if n == 1 else {}),
        lambda x, n: Tagged(x, n),
        lambda x, n: PackedSequence(x, torch.tensor([2, 2] if n == 1 else [3, 1])),
    ],
    ids=["tuple", "array in a tuple", "longer list", "fewer keys", "registered", "packed sequence"],
)
def test_a_value_that_out_cannot_take_is_an_error_before_anything_is_written(make):
    static = ferry.to(make(numbers(4, 1), 1), DEVICE)
    ferry.to(make(numbers(4, 2), 1), DEVICE, out=static)
    with pytest.raises(ValueError, match="batch"):
        ferry.to(make(numbers(4, 3), 2), DEVICE, out=static)
    tensor = static.tensor if isinstance(static, Tagged) else static["x" if isinstance(static, dict) else 0]
    assert tensor.tolist() == [2, 3, 4, 5]


def test_a_subclass_with_its_own_functions_gets_the_new_attributes_or_raises():
    def make(step, **attributes):
        tensor = numbers(2, step).as_subclass(PassesAttributesOn)
        vars(tensor).update(attributes)
        return [tensor]

    first = make(1, ids=[1], table=numbers(2, 1).to(DEVICE))
    static = ferry.to(first, DEVICE)
    ferry.to(make(2, ids=[2], table=numbers(2, 7).to(DEVICE), note="new"), DEVICE, out=static)
    assert (static[0].tolist(), static[0].ids, static[0].table.tolist(), static[0].note) == ([2, 3], [2], [7, 8], "new")
    assert first[0].table.tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"batch\[0\]\.note"):
        ferry.to(make(3, ids=[3], table=numbers()), DEVICE, out=static)
    assert (static[0].tolist(), static[0].ids) == ([2, 3], [2])


def test_a_subclass_with_its_own_to_decides_its_attributes_and_the_tensors_that_it_moves_are_filled():
    class Masked(torch.Tensor):
        def to(self, *args, **kwargs):
            result = self.as_subclass(torch.Tensor).to(*args, **kwargs).as_subclass(Masked)
            result.mask, result.where = self.mask.to(*args, **kwargs), result.device
            return result

    def make(step):
        tensor = numbers(2, step).as_subclass(Masked)
        tensor.mask, tensor.dropped = numbers(2, -step), step
        return tensor

    static = ferry.to(make(1), DEVICE)
    mask = static.mask
    with ferry.sim.check():
        ferry.to(make(5), DEVICE, out=static)
    assert (static.tolist(), mask.tolist()) == ([5, 6], [-5, -4])
    assert static.mask is mask and static.where == DEVICE and not hasattr(static, "dropped")


@pytest.mark.parametrize(("source", "target"), [("cpu", DEVICE), (DEVICE, "cpu"), (DEVICE, DEVICE), ("cpu", "cpu")])
@pytest.mark.parametrize("rows", [3, LARGE])
def test_any_strides_on_either_side_and_casts(source, target, rows):
    values = torch.rand(rows, 2).to(source)
    sources = [values, values.T, values[:, 1], values.T, values]
    table = torch.zeros(rows, 4, dtype=torch.half, device=target)
    outs = [torch.zeros(one.shape, dtype=torch.half, device=target) for one in sources[:3]]
    outs += [torch.zeros(rows, 2, dtype=torch.half, device=target).T, table[:, 1:3]]
    ferry.to(sources, target, dtype=torch.half, out=outs)
    assert all(torch.equal(out.cpu(), one.cpu().half()) for out, one in zip(outs, sources, strict=True))
    assert not table[:, 0].any() and not table[:, 3].any()


def test_tensors_may_trade_places():
    first, second = ferry.to([numbers(2, 1), numbers(2, 5)], DEVICE)
    ferry.to([first, second], DEVICE, out=[second, first])
    assert (first.tolist(), second.tolist()) == ([5, 6], [1, 2])


@pytest.mark.parametrize(("source", "target"), [("cpu", DEVICE), (DEVICE, "cpu")])
def test_autograd_sees_that_out_has_changed(source, target):
    static = numbers().to(target)
    loss = (static * torch.ones(6, device=target, requires_grad=True)).sum()
    ferry.to(numbers().to(source), target, out=static)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_are_filled_without_grad_and_skipped_keys_need_no_place():
    layer = torch.nn.Linear(2, 2).to(DEVICE)
    with torch.no_grad():
        ferry.to({"bias": numbers(2), "step": numbers()}, DEVICE, skip_keys="step", out={"bias": layer.bias})
    assert layer.bias.tolist() == [1, 2]


def test_an_out_larger_than_the_buffers_is_filled_without_holding_it_twice():
    sources = [torch.ones(1).expand(24 << 20)] * 4
    static = [torch.empty(24 << 20, device=DEVICE) for _ in sources]
    torch.sim.reset_peak_memory_stats(DEVICE)
    before = torch.sim.memory_allocated(DEVICE)
    ferry.to(sources, DEVICE, out=static)
    assert torch.sim.max_memory_allocated(DEVICE) - before <= 256 << 20
    assert all(one[-1] == 1 for one in static)


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(3, device=DEVICE)


MISMATCHES = {
    "shape": lambda _: {"b": [torch.zeros(4, device=DEVICE)]},
    "dtype": lambda _: {"b": [torch.zeros(3, dtype=torch.half, device=DEVICE)]},
    "is on cpu": lambda _: {"b": [torch.zeros(3)]},
    "in place of a Tensor": lambda _: {"b": [None]},
    "no place": lambda _: {"b": []},
    "the batch has none": lambda _: {"b": [torch.zeros(3, device=DEVICE)] * 2},
    "requires grad": lambda _: {"b": [torch.zeros(3, device=DEVICE, requires_grad=True)]},
    "expanded": lambda _: {"b": [torch.zeros(1, device=DEVICE).expand(3)]},
    "inference mode": lambda _: {"b": [inference_tensor()]},
    "same tensor": lambda first: {"b": [first]},
}


@pytest.mark.parametrize("cause", MISMATCHES)
def test_a_mismatch_names_its_path_before_anything_is_written(cause):
    first = torch.zeros(3, device=DEVICE)
    static = {"a": first, **MISMATCHES[cause](first)}
    with counted() as calls, pytest.raises(ValueError, match=cause) as raised:
        ferry.to({"a": numbers(3), "b": [numbers(3)]}, DEVICE, out=static)
    assert "batch['b'][" in str(raised.value) and calls["h2d"] == 0 and not first.any()


def test_what_cannot_be_combined_is_refused():
    with pytest.raises(ValueError, match="own `to`"):
        ferry.to([torch.nn.Linear(1, 1)], "cpu", out=[torch.nn.Linear(1, 1)])
    with pytest.raises(ValueError, match="pin_memory"):
        ferry.to(numbers(), "cpu", out=numbers(), pin_memory=True)
    with pytest.raises(ValueError, match="pin_memory is for moves to the CPU"):
        ferry.to(numbers(), DEVICE, pin_memory=True)


def test_out_works_in_compiled_code():
    static = torch.zeros(6)
    torch.compile(lambda values: ferry.to(values + 1, "cpu", out=static), backend="eager")(numbers())
    assert torch.equal(static, numbers() + 1)
