"""Modules, and other objects that have their own `to`."""

import copy
import io
import threading

import pytest
import torch
from helpers import DEVICE, counted, numbers
from torch import nn

import torchferry as ferry


def trained_model():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)), nn.BatchNorm1d(4))
    model[1].weight = model[0].weight
    model(torch.rand(3, 4)).square().sum().backward()
    return model


def tensors_of(model):
    return [*model.parameters(), *(parameter.grad for parameter in model.parameters()), *model.buffers()]


def assert_like(model, expected):
    for got, wanted in zip(tensors_of(model), tensors_of(expected), strict=True):
        assert (type(got), got.device, got.requires_grad) == (type(wanted), wanted.device, wanted.requires_grad)
        assert torch.equal(got, wanted)
    assert model[1].weight is model[0].weight


def test_a_module_gets_the_result_of_its_to_in_one_copy():
    model, expected = trained_model(), trained_model()
    parameters = list(model.parameters())
    for target, direction in ((DEVICE, "h2d"), ("cpu", "d2h")):
        with counted() as calls:
            assert ferry.to({"model": model}, target)["model"] is model
        assert calls[direction] == calls["host_waits"] == 1
        assert_like(model, expected.to(target))
    assert all(one is other for one, other in zip(model.parameters(), parameters, strict=True))


def test_a_module_with_a_way_of_its_own_keeps_it():
    class StaysOnTheHost(nn.Linear):
        def _apply(self, fn, recurse=True):
            return self

    class Announces(nn.Linear):
        def to(self, device):
            return str(device)

    model = nn.ModuleList([StaysOnTheHost(99, 99), nn.GRU(2, 2), nn.Linear(2, 2)])
    with counted() as calls:
        ferry.to(model, DEVICE)
    assert model[0].weight.is_cpu and calls["bytes"] < 99 * 99 and model[2].weight.device == DEVICE
    assert model[1](torch.ones(1, 2, device=DEVICE))[0].device == DEVICE
    assert ferry.to(Announces(1, 1), DEVICE) == str(DEVICE)
    with pytest.raises(NotImplementedError, match="to_empty"):
        ferry.to(nn.Linear(1, 1, device="meta"), DEVICE)


class InPlace:
    def __init__(self, values):
        self.store = {"values": values}
        self.lock = threading.Lock()

    def to(self, device):
        self.store["values"] = self.store["values"].to(device, non_blocking=True)


def test_a_download_through_an_objects_own_to_is_final():
    holder = InPlace(numbers().to(DEVICE))
    assert torch.equal(ferry.to(holder, "cpu").store["values"], numbers())


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_sink_writes_the_values_of_the_call_and_leaves_the_objects_where_they_are(device):
    model, expected = trained_model().to(device), trained_model()
    holder = InPlace(numbers().to(device).requires_grad_() + 0)
    gate, written = threading.Event(), []
    with ferry.Sink(lambda state: (gate.wait(60), written.extend(state))) as sink, torch.no_grad():
        sink.put([model, holder])
        live = [*tensors_of(model), holder.store["values"]]
        assert all(tensor.device == torch.device(device) for tensor in live)
        torch._foreach_zero_(live)
        gate.set()
    assert_like(written[0], expected)
    assert torch.equal(written[1].store["values"], numbers())


def test_a_sinks_copy_shares_resources_and_parameters_over_one_memory():
    class Handle:
        closed = 0

        def __del__(self):
            Handle.closed += 1

    model, written = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(DEVICE), []
    model[1].weight, model.extras = nn.Parameter(model[0].weight.data), {"handle": Handle(), "lock": threading.Lock()}
    with ferry.Sink(written.append) as sink:
        sink.put(model)
    assert written[0][0].weight.data_ptr() == written[0][1].weight.data_ptr() and written[0].extras == model.extras
    assert Handle.closed == 0


class Uncopyable:
    def __deepcopy__(self, memo):
        raise TypeError("never")


def test_a_sink_refuses_an_object_that_it_cannot_copy():
    holder = InPlace(numbers().to(DEVICE))
    holder.store["other"] = Uncopyable()
    with ferry.Sink(print) as sink, pytest.raises(TypeError, match=r"InPlace.*register.*batch\[0\]"):
        sink.put([holder])
    assert holder.store["values"].device == DEVICE


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_sink_keeps_tied_weights_tied(device):
    state = trained_model().to(device).state_dict()
    state["transposed"], state["equal"] = state["0.weight"].T, copy.deepcopy(state["0.weight"])
    file = io.BytesIO()
    with ferry.Sink(torch.save) as sink:
        sink.put(state, file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr() == saved["transposed"].data_ptr()
    assert saved["equal"].data_ptr() != saved["0.weight"].data_ptr()
    assert all(torch.equal(saved[name], tensor.cpu()) for name, tensor in state.items())
