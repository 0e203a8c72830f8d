"""Other libraries' batches, compared with what their own `to` gives."""

import copy
import gc
import pickle
import weakref

import attrs
import pydantic
import pytest
import torch

if not hasattr(torch.jit, "script"):
    pytest.skip("PyG and MONAI do not import without TorchScript", allow_module_level=True)

from accelerate.data_loader import prepare_data_loader
from monai.data import MetaTensor
from omegaconf import OmegaConf
from tensordict import TensorClass, TensorDict, TensorDictBase, is_tensorclass, lazy_stack, tensorclass
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.data.data import BaseData
from torch_geometric.loader import DataLoader as GraphLoader

import torchferry as ferry

DEVICE = torch.device("sim:1")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("error:The tensors in", "error:These batches come")]


def graph():
    return Data(torch.rand(5, 3), torch.randint(5, (2, 4)), pair=(torch.rand(1), torch.rand(2)), name="road")


def hetero():
    made = HeteroData()
    made["paper"].x, made["author"].x, made.year = torch.rand(3, 2), torch.rand(2, 2), torch.rand(1)
    made["author", "writes", "paper"].edge_index = torch.randint(2, (2, 3))
    return made


def rollout(**options):
    inner = TensorDict(done=torch.rand(4, 2) > 0.5, batch_size=[4, 2])
    return TensorDict(x=torch.rand(4, 3), next=inner, task="reach", batch_size=[4], **options)


@tensorclass
class Step:
    x: torch.Tensor
    rest: TensorDict
    task: str
    reward: torch.Tensor | None = None


class Frame(TensorClass):
    x: torch.Tensor
    y: torch.Tensor


BATCHES = {
    "graph": graph,
    "graphs": lambda: Batch.from_data_list([graph(), graph()]),
    "hetero": hetero,
    "heteros": lambda: Batch.from_data_list([hetero(), hetero()]),
    "temporal": lambda: TemporalData(torch.arange(3), torch.arange(3), torch.arange(3), torch.rand(3, 2)),
    "tensordict": rollout,
    "named and locked": lambda: rollout(names=["time"], device="cpu").lock_(),
    "shared": lambda: rollout().share_memory_(),
    "lazy stack": lambda: lazy_stack([rollout(), rollout().set("task", "push")], 1),
    "tensorclass": lambda: Step(torch.rand(4), rollout(), "reach", batch_size=[4]),
    "TensorClass": lambda: Frame(torch.rand(4), torch.rand(4), batch_size=[4]),
}
each_batch = pytest.mark.parametrize("make", BATCHES.values(), ids=BATCHES)


def describe(obj):
    """Everything about `obj` that a move could get wrong, as plain values."""
    if isinstance(obj, torch.Tensor):
        return obj.device, obj.dtype, obj.tolist()
    if isinstance(obj, BaseData):
        assert all(store._parent() is obj for store in obj.stores)
        return type(obj), [(store._key, describe(dict(store))) for store in obj.stores]
    if is_tensorclass(obj):
        return type(obj), describe(obj._tensordict), obj._non_tensordict
    if isinstance(obj, TensorDictBase):
        content = getattr(obj, "tensordicts", None) or dict(obj.items())
        return type(obj), obj.batch_size, obj.device, obj.names, obj.is_locked, obj.is_shared(), describe(content)
    if isinstance(obj, dict):
        return [(key, describe(value)) for key, value in obj.items()]
    return (type(obj), list(map(describe, obj))) if isinstance(obj, list | tuple) else obj


def own_to(batch, device):
    return (copy.copy(batch) if isinstance(batch, BaseData) else batch).to(device)


def through_accelerate(batch):
    ferry.compat.install(prefetch=2)
    try:
        loader = DataLoader([0], collate_fn=lambda _: copy.copy(batch) if isinstance(batch, BaseData) else batch)
        return next(iter(prepare_data_loader(loader, DEVICE, 1, 0, put_on_device=True)))
    finally:
        ferry.compat.uninstall()


MOVERS = {
    "to": lambda batch: ferry.to(batch, DEVICE),
    "to_async": lambda batch: ferry.to_async(batch, DEVICE).result(),
    "prefetch": lambda batch: next(iter(ferry.prefetch([batch], DEVICE, thread=False))),
    "accelerate": through_accelerate,
}


@each_batch
@pytest.mark.parametrize("move", MOVERS.values(), ids=MOVERS)
def test_one_copy_and_no_wait_give_what_its_own_to_gives(make, move):
    batch = make()
    original, before = describe(batch), ferry.sim.counters()
    with ferry.sim.check():
        moved = move(batch)
        assert [ferry.sim.counters()[name] - before[name] for name in ("h2d", "host_waits")] == [1, 0]
        assert describe(batch) == original
        assert describe(moved) == describe(own_to(batch, DEVICE))


@each_batch
def test_a_download_from_a_second_device_is_final(make):
    batch, written = make(), []
    there = own_to(batch, DEVICE)
    with ferry.sim.check():
        with ferry.Sink(written.append) as sink:
            sink.put(there)
        assert describe(ferry.to(there, "cpu")) == describe(written[0])
    assert describe(own_to(written[0], DEVICE)) == describe(there)
    assert ferry.to(there, DEVICE) is there


@pytest.mark.parametrize("make", [graph, rollout, BATCHES["tensorclass"]])
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_prefetch_snapshots_a_batch_that_is_refilled(make, device):
    def x_of(batch):
        return batch.x if hasattr(batch, "x") else batch["x"]

    def source():
        batch = make()
        for step in range(4):
            x_of(batch).fill_(step)
            yield batch

    assert [x_of(batch).max().item() for batch in list(ferry.prefetch(source(), device, thread=True))] == [0, 1, 2, 3]


def test_a_snapshot_copies_the_values_that_are_no_tensors():
    def source():
        names = set()
        batch = Step(torch.rand(4), rollout().set_non_tensor("task", names), names, batch_size=[4])
        for step in range(3):
            names.add(step)
            yield batch

    batches = list(ferry.prefetch(source(), DEVICE, thread=False))
    assert [(max(batch.task), max(batch.rest["task"])) for batch in batches] == [(0, 0), (1, 1), (2, 2)]


def test_a_snapshot_moves_nothing_among_the_values_that_are_no_tensors():
    module = torch.nn.Linear(1, 1)
    batch = rollout().set_non_tensor("task", {"module": module, "goal": torch.ones(1)})
    with pytest.warns(UserWarning, match="snapshot of the Linear"):
        (moved,) = ferry.prefetch([batch], DEVICE, thread=False, dtype=torch.half)
    assert module.weight.is_cpu and describe(moved["task"]["goal"]) == describe(torch.ones(1))


def test_a_snapshot_of_a_meta_tensor_has_an_affine_of_its_own():
    scan = MetaTensor(torch.rand(1, 4, 4), affine=torch.eye(4))
    (moved,) = ferry.prefetch([scan], DEVICE, thread=False)
    scan.affine.mul_(3)
    assert moved.affine[0, 0] == 1


def test_out_refuses_a_tensordict_with_other_text():
    static = ferry.to(rollout(), DEVICE)
    ferry.to(rollout(), DEVICE, out=static)
    with pytest.raises(ValueError, match="task"):
        ferry.to(rollout().set("task", "push"), DEVICE, out=static)


@pytest.mark.parametrize("make", [graph, rollout])
def test_keys_select_what_is_skipped_and_cast_and_a_transfer_keeps_no_source(make):
    batch = make()
    assert ferry.to(batch, DEVICE, skip_keys="x")["x"] is batch["x"]
    transfer, source = ferry.to_async(batch, DEVICE, dtype={"x": torch.half}), weakref.ref(batch["x"])
    del batch
    gc.collect()
    assert source() is None and transfer.result()["x"].dtype == torch.half


def test_a_tensordict_names_its_device_only_if_everything_is_there():
    assert ferry.to(rollout(), "cpu").device == torch.device("cpu")
    assert ferry.to(rollout(), DEVICE, skip_keys="done").device is None


def test_a_subclass_with_its_own_to_keeps_it():
    for base in (Data, TensorDict):
        assert ferry.to(type("Custom", (base,), {"to": lambda self, device: "custom"})(), DEVICE) == "custom"


@pytest.mark.parametrize("make", [graph, hetero])
def test_a_graph_loader_with_workers_gives_batches_that_split_again(make):
    graphs = [make() for _ in range(6)]
    batches = ferry.prefetch(GraphLoader(graphs, batch_size=3, num_workers=1), DEVICE)
    for got, wanted in zip(batches, GraphLoader(graphs, batch_size=3), strict=True):
        assert describe(got.to_data_list()) == describe(wanted.to(DEVICE).to_data_list())


def test_a_meta_tensor_gets_metadata_of_its_own():
    scan = MetaTensor(torch.rand(1, 4, 4), meta={"patient": 7}, applied_operations=[{"class": "Load"}])
    for moved in (ferry.to({"image": scan}, DEVICE)["image"], *ferry.prefetch([scan], DEVICE)):
        assert type(moved) is MetaTensor and moved.device == DEVICE and moved.meta["patient"] == 7
        moved.applied_operations.append({"class": "Flip"})
        assert len(scan.applied_operations) == 1 and torch.equal(moved.cpu(), scan)


@pytest.mark.filterwarnings("ignore:torchferry cannot take a snapshot")
@pytest.mark.parametrize("move", [MOVERS["to"], MOVERS["prefetch"]])
def test_omegaconfs_values_are_not_evaluated(move):
    settings = OmegaConf.create({"required": "???", "broken": "${nowhere}", "list": ["${oc.env:NO_SUCH_VARIABLE}"]})
    moved = move([settings, settings.list, torch.ones(1)])
    assert moved[0] is settings and moved[1] is settings.list and moved[2].device == DEVICE


def test_attrs_classes_are_reported_and_then_entered():
    @attrs.frozen
    class Sample:
        x: torch.Tensor = attrs.field(validator=lambda self, field, x: x.numpy())  # it fails off the CPU
        name: str = "road"

    sample = Sample(torch.ones(2))
    with pytest.warns(UserWarning, match=r"register\(Sample\)"):
        assert ferry.to(sample, DEVICE) is sample
    ferry.register(Sample)
    moved = ferry.to(sample, DEVICE)
    assert (moved.x.device, moved.name, sample.x.is_cpu) == (DEVICE, "road", True)


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True, extra="allow")


class Scene(Model):
    x: torch.Tensor
    name: str = "road"
    _seen: int = 0


def test_pydantic_models_are_reported_and_then_entered_and_share_no_bookkeeping():
    scene = Scene(x=torch.ones(2), mask=torch.ones(1))
    original = pickle.dumps(scene.model_fields_set)
    with pytest.warns(UserWarning, match=r"register\(Scene\)"):
        ferry.to(scene, DEVICE)
    ferry.register(Model)
    moved = ferry.to(scene, DEVICE)
    assert type(moved) is Scene and moved.x.device == moved.mask.device == DEVICE
    moved.name, moved._seen = "river", 1
    assert (scene.name, scene._seen, pickle.dumps(scene.model_fields_set)) == ("road", 0, original)


def test_out_refuses_a_batch_of_graphs_that_is_divided_otherwise():
    def graphs(*sizes):
        return Batch.from_data_list([Data(x=torch.rand(size, 2)) for size in sizes])

    static, same = ferry.to(graphs(1, 3), DEVICE), graphs(1, 3)
    assert torch.equal(ferry.to(same, DEVICE, out=static)[1].x.cpu(), same[1].x)
    with pytest.raises(ValueError, match="in more than its tensors"):
        ferry.to(graphs(2, 2), DEVICE, out=static)
