import collections
import dataclasses

import pytest
import torch
from corpus import CONTAINERS, Named, outline
from helpers import DEVICE, numbers

import torchferry as ferry


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_built_in_containers_trace_in_one_graph(backend):
    @torch.compile(fullgraph=True, backend=backend)
    def step(batch):
        moved = ferry.to(batch, DEVICE, dtype={"x": torch.double}, skip_keys=["raw"])
        return moved, moved["x"][0].sum()

    leaf, shared, names = numbers().requires_grad_(), [torch.arange(3)], ["cat"]
    batch = {
        "x": [leaf, (numbers(), None)],
        "raw": numbers(),
        "named": Named(numbers()),
        "rest": collections.OrderedDict(a=shared, b=shared, names=names),
    }
    moved, total = step(batch)
    total.backward()
    assert torch.equal(leaf.grad, torch.ones(6))
    assert (moved["x"][1][0].device, moved["x"][1][0].dtype) == (DEVICE, torch.double)
    assert moved["raw"] is batch["raw"] and moved["named"].x.device == DEVICE
    rest = moved["rest"]
    assert type(rest) is collections.OrderedDict and rest["a"][0] is rest["b"][0] and rest["names"] is names


@pytest.mark.parametrize(("wrap", "unwrap", "path", "keyed"), CONTAINERS.values(), ids=CONTAINERS)
def test_each_container_comes_back_as_without_the_compiler(wrap, unwrap, path, keyed):
    def move(batch):
        return ferry.to(batch, DEVICE, dtype={"x": torch.half})

    tensor = numbers()
    batch = wrap(tensor)
    before = outline(batch)
    moved = torch.compile(move, backend="eager")(batch)
    assert outline(moved) == outline(batch) == before and unwrap(batch) is tensor
    assert (unwrap(moved).device, unwrap(moved).dtype) == (DEVICE, torch.half if keyed else torch.float)
    assert torch.equal(unwrap(moved).cpu().float(), tensor)


@pytest.mark.parametrize("cls", [collections.OrderedDict, type("Noted", (Named,), {})])
def test_an_attribute_moves_although_code_was_compiled_for_a_container_without_it(cls):
    move = torch.compile(lambda batch: ferry.to(batch, DEVICE), backend="eager")
    batch = cls(x=numbers())
    assert vars(move(batch)) == {}
    batch.mask = numbers(3)
    assert move(batch).mask.device == DEVICE and batch.mask.is_cpu


def test_a_download_is_final_whatever_non_blocking_says():
    download = torch.compile(lambda x: ferry.to([x * 2], "cpu", non_blocking=True), fullgraph=True, backend="eager")
    assert torch.equal(download(numbers().to(DEVICE))[0], numbers() * 2)


def test_other_structures_and_errors_break_the_graph_and_stay_right():
    @dataclasses.dataclass
    class Sample:
        x: torch.Tensor

    batch = [Sample(numbers()), collections.deque([numbers()], 2)]
    sample, queue = torch.compile(lambda batch: ferry.to(batch, DEVICE), backend="eager")(batch)
    assert sample.x.device == queue[0].device == DEVICE and queue.maxlen == 2
    with pytest.raises(ValueError, match="floating-point"):
        torch.compile(lambda x: ferry.to(x, DEVICE, dtype=torch.int8), backend="eager")(numbers())
