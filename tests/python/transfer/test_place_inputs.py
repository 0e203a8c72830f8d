import copy
import pickle
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import MODULE, TYPE
from torch.nn.parallel import DistributedDataParallel

import torchferry as ferry
from torchferry import compat, sim
from torchferry.sim._testing import busy

pytestmark = pytest.mark.integrations

DEVICE = torch.device(TYPE, 0)
Pair = namedtuple("Pair", ["x", "y"])


class Echo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, *args, **kwargs):
        return args, kwargs


def test_arguments_arrive_in_one_copy_with_their_types():
    module = Echo()
    ferry.place_inputs(module, DEVICE, skip_keys="lengths")
    x, lengths = torch.arange(3), torch.ones(2)
    before = sim.counters()["h2d"]
    (same, pair, items), kwargs = module(x, Pair(x, torch.ones(1)), [torch.zeros(1), "a"], mask=x + 1, lengths=lengths)
    assert sim.counters()["h2d"] - before == 1
    assert (type(pair), type(items), items[1]) == (Pair, list, "a")
    assert {tensor.device for tensor in (same, *pair, items[0], kwargs["mask"])} == {DEVICE}
    assert same is pair.x
    assert kwargs["lengths"] is lengths
    assert kwargs["mask"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("pinned", [False, True])
def test_the_copy_overlaps_earlier_compute(pinned):
    module, x = Echo(), torch.ones(4, pin_memory=pinned)
    ferry.place_inputs(module, DEVICE)
    costs = sim.configure(latency=40.0)
    try:
        MODULE.synchronize()
        start = sim.now()
        sim.work(100)
        (moved,), _ = module(x)
        x.zero_()
        assert sim.now() - start < 1
        MODULE.synchronize()
        assert sim.now() - start == pytest.approx(100, abs=5)
    finally:
        sim.configure(**costs)
    assert moved.tolist() == [1] * 4


def test_it_runs_before_earlier_hooks_and_can_be_removed():
    module, devices = Echo(), []
    module.register_forward_pre_hook(lambda _, args: devices.append(args[0].device.type))
    handle = ferry.place_inputs(module, TYPE)
    module(torch.ones(1))
    handle.remove()
    module(torch.ones(1))
    assert devices == [TYPE, "cpu"]


def test_a_device_without_an_index_is_read_when_the_hook_is_added():
    module = Echo()
    with MODULE.device(2):
        ferry.place_inputs(module, TYPE)
    assert module(torch.ones(1))[0][0].device == torch.device(TYPE, 2)


def test_a_module_with_the_hook_can_be_copied_pickled_and_compiled():
    module, x = Echo(), torch.ones(2)
    ferry.place_inputs(module, DEVICE)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    for variant in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        (pair, first, second), kwargs = variant((x, 1), [x + 1], [x + 2], extras={"x": x})
        assert {tensor.device for tensor in (pair[0], *first, *second, kwargs["extras"]["x"])} == {DEVICE}


def test_gradients_reach_an_input_on_the_cpu():
    module, x = torch.nn.Flatten(0), torch.ones(2, requires_grad=True)
    ferry.place_inputs(module, DEVICE)
    (module(x) * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_bad_arguments_are_reported_when_the_hook_is_added():
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module"):
        ferry.place_inputs(len, DEVICE)
    with pytest.raises(RuntimeError, match=f"{TYPE}:99"):
        ferry.place_inputs(Echo(), f"{TYPE}:99")
    with pytest.raises(TypeError, match="skip_keys"):
        ferry.place_inputs(Echo(), DEVICE, skip_keys=[["mask"]])


@pytest.fixture
def ddp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DistributedDataParallel(Echo().to(DEVICE), device_ids=[0])
    dist.destroy_process_group()


@pytest.mark.parametrize("way", ["place_inputs", "install"])
def test_ddp_makes_one_copy_and_does_not_wait(ddp, way):
    inputs = [torch.full((2,), index) for index in range(6)]
    try:
        ferry.place_inputs(ddp, DEVICE) if way == "place_inputs" else compat.install()
        with torch.no_grad():
            ddp(inputs)
            before = sim.counters()["h2d"]
            with busy(DEVICE):
                (moved,), _ = ddp(inputs)
    finally:
        compat.uninstall()
    assert sim.counters()["h2d"] - before == 1
    assert [(tensor.device, tensor[0].item()) for tensor in moved] == [(DEVICE, index) for index in range(6)]


@pytest.mark.subprocess
def test_the_ddp_example_runs_clean_under_the_checker(run_python):
    example = Path(__file__).parents[3] / "examples" / "ddp.py"
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port={port}"]
    output = run_python(*launch, "-m", "torchferry", "check", example)
    assert output.count("gradients equal a single process's") == 2
