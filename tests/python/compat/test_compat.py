"""Where the drop-ins must do better than their originals: waits, copies, races and awkward containers."""

import array
import dataclasses
import threading
from collections import Counter, UserString, defaultdict, deque, namedtuple
from collections.abc import Sequence

import pytest
import torch
from helpers import MODULE, TYPE
from random_batches import Movable, View
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from transformers import BatchEncoding, BatchFeature

import torchferry as ferry
from torchferry import compat, sim
from torchferry.sim._testing import busy

pytestmark = pytest.mark.integrations

DEVICE = torch.device(TYPE, 0)
CPU = torch.device("cpu")
BLOCKING = {
    "accelerate": compat.send_to_device,
    "ddp": lambda batch, device: compat.recursive_to(batch, device, False)[0],
    "ddp-side-stream": lambda batch, device: compat.to_kwargs((batch,), {}, device, True)[0][0][0],
}
NON_BLOCKING = {
    "accelerate-non-blocking": lambda batch, device: compat.send_to_device(batch, device, non_blocking=True),
    "lightning": compat.move_data_to_device,
}
ALL = BLOCKING | NON_BLOCKING


def each(moves):
    return pytest.mark.parametrize("move", moves.values(), ids=moves)


def copies_of(action):
    before = ferry.stats().copies
    result = action()
    return result, ferry.stats().copies - before


@each(ALL)
def test_a_batch_is_one_copy_that_does_not_wait_for_compute(move):
    batch = {"x": [torch.full((4,), float(index)) for index in range(20)], "y": (torch.arange(3),)}
    move(batch, DEVICE)
    with busy(DEVICE):
        moved, copies = copies_of(lambda: move(batch, DEVICE))
        batch["y"][0].zero_()
    assert copies == 1
    assert moved["y"][0].tolist() == [0, 1, 2]
    assert [tensor[0].item() for tensor in moved["x"]] == list(range(20))


@each(ALL)
def test_a_download_is_final_on_return(move):
    values = torch.arange(1000.0).to(DEVICE)
    sim.work(50)
    moved = move([values + 1, (values + 2).requires_grad_()], CPU)
    assert torch.equal(moved[0], torch.arange(1000.0) + 1)
    assert torch.equal(moved[1], torch.arange(1000.0) + 2)


@each(NON_BLOCKING)
def test_a_download_by_an_objects_own_to_is_final_on_return(move):
    ones = torch.ones(100, device=DEVICE)
    movable, encoding = move([Movable(ones), BatchEncoding({"ids": ones})], "cpu")
    assert movable.tensor.sum() == encoding["ids"].sum() == 100


@each(ALL)
@pytest.mark.parametrize("length", [8, 1 << 19])
def test_a_pinned_source_is_read_after_the_queued_work_that_fills_it(move, length):
    pinned = torch.zeros(length).pin_memory()
    pinned.copy_(torch.ones(length, device=DEVICE), non_blocking=True)
    assert move([pinned], DEVICE)[0].sum().item() == length


@each(BLOCKING)
@pytest.mark.parametrize("length", [8, 1 << 19])
def test_a_pinned_source_may_be_overwritten_after_a_blocking_call(move, length):
    pinned = torch.ones(length).pin_memory()
    sim.work(50)
    moved = move([pinned], DEVICE)
    pinned.zero_()
    assert moved[0].sum().item() == length


@each(ALL)
def test_a_source_on_another_device_may_be_overwritten_at_once(move):
    sources = [torch.ones(length, device=f"{TYPE}:1") for length in (8, 8, 1 << 19)]
    sim.work(50, DEVICE)
    moved = move(sources, DEVICE)
    for source in sources:
        source.zero_()
    assert [tensor.sum().item() for tensor in moved] == [8, 8, 1 << 19]


@each(NON_BLOCKING)
def test_a_pinned_source_does_not_make_a_non_blocking_call_wait(move):
    pinned = torch.ones(8).pin_memory()
    with busy(DEVICE):
        moved = move([pinned], DEVICE)
    assert moved[0].sum().item() == 8


def test_lightning_blocks_for_pinned_tokenizer_output_as_its_own_to_does():
    pinned = torch.ones(8).pin_memory()
    moved = compat.move_data_to_device(BatchEncoding({"ids": pinned}), DEVICE)
    pinned.zero_()
    assert moved["ids"].sum().item() == 8


@pytest.mark.parametrize("cls", [BatchEncoding, BatchFeature])
@each({"accelerate": compat.send_to_device, **NON_BLOCKING})
def test_tokenizer_output_is_moved_in_place_in_one_copy(move, cls):
    batch = cls({"ids": torch.arange(4), "mask": torch.ones(4), "types": torch.zeros(4)})
    before = sim.counters()["h2d"]
    assert move(batch, DEVICE) is batch
    assert sim.counters()["h2d"] - before == 1
    assert {tensor.device for tensor in batch.values()} == {DEVICE}


@pytest.mark.parametrize("side_stream", [False, True])
def test_the_flag_decides_whether_a_small_upload_overlaps_compute(side_stream):
    costs = sim.configure(latency=40.0)
    try:
        MODULE.synchronize()
        start = sim.now()
        sim.work(100)
        compat.recursive_to([torch.ones(4)], DEVICE, side_stream)
        MODULE.synchronize()
        assert sim.now() - start == pytest.approx(100 if side_stream else 140, abs=5)
    finally:
        sim.configure(**costs)


def test_to_kwargs_moves_arguments_keywords_and_packed_sequences_together():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    ((args,), (kwargs,)), copies = copies_of(lambda: compat.to_kwargs((packed,), {"y": torch.ones(2)}, DEVICE, True))
    assert copies == 1
    assert [tensor.device for tensor in (*args[0], kwargs["y"])] == [DEVICE, CPU, DEVICE, DEVICE, DEVICE]


def test_ddp_calls_the_to_of_a_packed_sequence_that_overrides_it():
    class Halving(PackedSequence):
        def to(self, device):
            return super().to(device, torch.float16)

    (moved,) = compat.recursive_to(Halving(*pack_sequence([torch.ones(2)])), DEVICE, True)
    assert (moved.data.device, moved.data.dtype) == (DEVICE, torch.float16)


@each(ALL)
def test_containers_that_the_originals_cannot_rebuild(move):
    class Named(dict):
        def __init__(self, name, **entries):
            super().__init__(entries)
            self.name = name

    class Tagged(dict):
        def __init__(self, entries, tag=None):
            super().__init__(entries)
            self.tag = tag

    edge = namedtuple("Edge", ["start", "to"])
    x = torch.ones(2)
    batch = [defaultdict(list, x=x), Counter(a=2, x=x), Named("n", x=x), Tagged({"x": x}, "t"), edge(x, x)]
    default, counter, named, tagged, pair = moved = move(batch, DEVICE)
    assert list(map(type, moved)) == list(map(type, batch))
    assert {mapping["x"].device for mapping in moved[:4]} == {pair.to.device} == {DEVICE}
    assert (default.default_factory, counter["a"], len(counter), named.name, tagged.tag) == (list, 2, 2, "n", "t")
    assert all(mapping["x"] is x for mapping in batch[:4])


@each(ALL)
def test_attributes_that_lead_out_of_a_container_are_not_followed(move):
    class Node(dict):
        def __init__(self, entries):
            super().__init__(entries)
            self.parent = None
            for child in self.values():
                if isinstance(child, Node):
                    child.parent = self

    root = Node({"child": Node({"x": torch.ones(2)})})
    root.model = torch.nn.Linear(1, 1)
    moved = move(root, DEVICE)
    assert (moved["child"]["x"].device, moved.model.weight.device) == (DEVICE, CPU)
    assert moved["child"].parent is moved
    assert root["child"].parent is root


@each(ALL)
def test_leaves_that_look_like_containers_or_movables(move):
    leaves = [range(10**15), memoryview(b"ab"), array.array("i", [1]), UserString("ab"), torch.nn.ReLU]
    if move is compat.move_data_to_device:
        leaves.append(dataclasses.make_dataclass("Schema", ["x"]))
    assert all(moved is leaf for moved, leaf in zip(move(leaves, DEVICE), leaves, strict=True))


@each({"accelerate": compat.send_to_device, **NON_BLOCKING})
def test_an_object_whose_to_returns_nothing_is_kept(move):
    class Forgetful:
        def to(self, device):
            self.device = torch.device(device)

    obj = Forgetful()
    assert move([obj], DEVICE) == [obj]
    assert obj.device == DEVICE


@each({"accelerate": compat.send_to_device, **NON_BLOCKING})
def test_a_mapping_whose_constructor_takes_other_arguments(move):
    class Scoped(View):
        def __init__(self, scope, entries):
            super().__init__(entries)
            self.scope = scope

    moved = move(Scoped("train", {"x": torch.ones(2)}), DEVICE)
    assert (type(moved), moved.scope, moved["x"].device) == (Scoped, "train", DEVICE)


def test_lightning_moves_frozen_and_uncopyable_dataclasses():
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        x: torch.Tensor
        unset: int = dataclasses.field(init=False, repr=False)

    frozen = Frozen(torch.ones(2))
    vars(frozen)["lock"] = threading.Lock()
    moved = compat.move_data_to_device(frozen, DEVICE)
    assert (moved.x.device, moved.lock, frozen.x.device) == (DEVICE, frozen.lock, CPU)


def test_lightning_moves_sequences_whose_constructors_take_other_arguments():
    class Stereo(Sequence):
        def __init__(self, left, right):
            self.left, self.right = left, right

        def __getitem__(self, index):
            return (self.left, self.right)[index]

        def __len__(self):
            return 2

    stereo = Stereo(torch.ones(2), torch.zeros(2))
    moved, window = compat.move_data_to_device([stereo, deque([torch.ones(1)], maxlen=3)], DEVICE)
    assert [tensor.device for tensor in (*moved, *stereo, *window)] == [DEVICE, DEVICE, CPU, CPU, DEVICE]
    assert window.maxlen == 3


@each(ALL)
def test_a_missing_device_is_an_error_only_for_a_tensor(move):
    missing = torch.device(TYPE, 99)
    assert move([1, "a"], missing) == [1, "a"]
    with pytest.raises(RuntimeError, match=r"(99|ordinal)(.|\n)*\['x'\]"):
        move({"x": torch.ones(1)}, missing)


@each(ALL)
def test_a_cycle_is_a_clear_error(move):
    batch = [torch.ones(1)]
    batch.append(batch)
    with pytest.raises(ValueError, match="cycle"):
        move(batch, DEVICE)


@each(ALL)
def test_gradients_flow_back_to_the_source(move):
    source = torch.ones(3, requires_grad=True)
    first, second = move([source, source], DEVICE)
    (first * 2 + second).sum().backward()
    assert source.grad.tolist() == [3, 3, 3]
