"""torch.compile compiles the blocks of an offloaded model, and like blocks share their graphs."""

import copy

import pytest
import torch
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, allocated, sample
from torch import nn

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore:An offloaded model is compiled block by block")


class Scaled(Layer):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return super().forward(x * self.gain)


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return []


def each_block(model, **options):
    for layer in model.layers:
        layer.compile(fullgraph=True, **options)
    return model


def wrapped_blocks(model, **options):
    model.layers = nn.ModuleList(torch.compile(layer, **options) for layer in model.layers)
    return model


def in_place(model, **options):
    model.compile(**options)
    return model


def results(model, train, device=DEVICE):
    torch.manual_seed(1)
    found = []
    with torch.set_grad_enabled(train):
        for _ in range(2):
            found.append(model(sample().to(device)))
            if train:
                gains = [one for one in model.parameters() if one.requires_grad]
                found += torch.autograd.grad(found[-1].square().sum(), gains)
    return [tensor.detach().cpu() for tensor in found]


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("compiles_first", [False, True])
@pytest.mark.parametrize("compile_", [each_block, wrapped_blocks, in_place, torch.compile])
def test_the_blocks_are_compiled_once_and_stay_in_the_budget(graphs, compile_, compiles_first, train):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = Stack(layer=Scaled)
    expected = results(copy.deepcopy(model).to(DEVICE), train)
    if compiles_first:
        model = compile_(model, backend=backend)
    model = ferry.offload(model, DEVICE, budget=3 * BLOCK + 4096, train=True)
    if not compiles_first:
        model = compile_(model, backend=backend)
    before = allocated()
    with ferry.sim.check():
        torch.testing.assert_close(results(model, train), expected)
    assert allocated() - before < BLOCK
    # Streamed blocks share one, and so do resident ones. In training the first block's input needs no gradient.
    assert 1 <= sum("linear" in graph.code for graph in graphs) <= 2 + train
    torch.testing.assert_close(results(ferry.restore(model), train, "cpu"), expected)


def test_compiling_the_whole_model_says_once_what_stays_uncompiled(graphs):
    model = torch.compile(ferry.offload(Stack(), DEVICE, budget=2 * BLOCK), backend="eager")
    with pytest.warns(UserWarning, match="between the blocks") as caught:
        model(sample()), model(sample())
    assert sum("between the blocks" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_the_code_behind_a_placeholder_is_not_compiled(graphs):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 40 * WIDTH))
    expected = model(x := sample())
    ferry.offload(model, DEVICE, budget=4 * BLOCK)
    model[1].compile(backend="eager")
    torch.testing.assert_close(model(x).cpu(), expected)


def test_torchs_own_layers_are_compiled_as_blocks(graphs):
    model = ferry.offload(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))), DEVICE, budget=2 * BLOCK)
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)(sample())
    assert sum("linear" in graph.code for graph in graphs) == 1


def test_a_class_that_is_allowed_in_the_graph_compiles_whole(graphs):
    marked = torch.compiler.allow_in_graph(type("Marked", (Scaled,), {}))
    resident = Stack(4, marked)
    model = ferry.offload(copy.deepcopy(resident), DEVICE, budget=2 * BLOCK + 2048, train=True)
    each_block(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    torch.testing.assert_close(results(model, False), results(resident, False, "cpu"))
    assert len(graphs) == 1


@pytest.mark.subprocess  # it starts the C++ compiler
def test_inductor_trains_through_weights_from_a_checkpoint(graphs):
    resident = Stack(4, Scaled)
    model = ferry.offload(
        Stack(4, Scaled), "cpu", budget=2 * BLOCK + 2048, train=True, checkpoint=copy.deepcopy(resident.state_dict())
    )
    torch.testing.assert_close(results(each_block(model), True, "cpu"), results(resident, True, "cpu"))
