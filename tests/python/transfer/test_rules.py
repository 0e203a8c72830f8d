"""Types that torch's pytree knows, and the walk's `leaves` and `map`."""

import dataclasses

import pytest
import torch
from helpers import DEVICE, counted, numbers
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree as pytree

import torchferry as ferry
from torchferry import _C

pytestmark = pytest.mark.filterwarnings("error:The tensors in")


def pytree_class(with_keys, **members):
    def construct(self, boxes, labels, name):
        self.boxes, self.labels, self.name = boxes, labels, name

    def flatten_with_keys(scene):
        return [(pytree.GetAttrKey(key), getattr(scene, key)) for key in ("boxes", "labels")], scene.name

    cls = type("Scene", (), {"__init__": construct, **members})
    pytree.register_pytree_node(
        cls,
        lambda scene: ([scene.boxes, scene.labels], scene.name),
        lambda children, name: cls(*children, name),
        flatten_with_keys_fn=flatten_with_keys if with_keys else None,
    )
    return cls


@pytest.mark.parametrize("with_keys", [False, True])
def test_a_pytree_node_is_entered(with_keys):
    scene = pytree_class(with_keys)(numbers(), [numbers(2)], "street")
    with counted() as moved:
        result = ferry.to({"scene": scene}, DEVICE)["scene"]
    assert (result.boxes.device, result.labels[0].device, result.name, moved["h2d"]) == (DEVICE, DEVICE, "street", 1)
    assert type(result) is type(scene) and scene.boxes.is_cpu


def test_the_names_of_a_pytree_node_are_keys():
    result = ferry.to(pytree_class(True)(numbers(), numbers(), ""), DEVICE, skip_keys="labels")
    assert (result.boxes.device, result.labels.is_cpu) == (DEVICE, True)


def test_an_own_to_and_a_registration_come_before_pytree():
    assert ferry.to(pytree_class(True, to=lambda self, device: "own")(1, 2, 3), DEVICE) == "own"
    cls = ferry.register(pytree_class(True), lambda scene: ([scene.boxes], None), lambda children, _: children)
    assert ferry.to(cls(numbers(), 2, 3), DEVICE)[0].device == DEVICE


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_leaves_and_map_see_what_to_moves_and_move_nothing():
    packed = pack_sequence([numbers(2)]).to(DEVICE)
    batch = {"pair": Pair(numbers(), packed), "scene": pytree_class(False)(numbers(3), 0, ""), "skipped": numbers()}
    with counted() as moved:
        found, doubled = _C.leaves(batch, "skipped"), _C.map(batch, lambda tensor: tensor * 2, "skipped")
    assert [len(tensor) for tensor in found] == [6, 2, 3] and moved["h2d"] == moved["d2h"] == 0
    for before, after in zip(found, _C.leaves(doubled, "skipped"), strict=True):
        assert torch.equal(after, before * 2)
    assert doubled["skipped"] is batch["skipped"] and _C.map(batch, lambda tensor: tensor) is batch
