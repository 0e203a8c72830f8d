"""The rules of the walk that are not about one kind of container."""

import collections
import collections.abc
import configparser
import dataclasses
import functools
import threading
import types
import warnings

import pytest
import torch
from corpus import Columns, Vault
from helpers import DEVICE, counted, numbers
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import torchferry as ferry


def nested(levels, inner):
    return functools.reduce(lambda value, _: [value], range(levels), inner)


def test_two_hundred_levels_are_the_limit():
    assert ferry.to(nested(200, numbers()), DEVICE)
    with pytest.raises(ValueError, match="200 levels"):
        ferry.to(nested(201, numbers()), DEVICE)
    shared = nested(150, numbers())
    with pytest.raises(ValueError, match="200 levels"):
        ferry.to([shared, nested(50, shared)], DEVICE)


def test_the_innermost_key_decides_the_dtype():
    batch = {"a": {"pixels": numbers(), "boxes": numbers(), "ids": torch.arange(3)}, "b": numbers()}
    moved = ferry.to(batch, DEVICE, dtype={"a": torch.bfloat16, "boxes": None})
    assert [t.dtype for t in (*moved["a"].values(), moved["b"])] == [
        torch.bfloat16,
        torch.float,
        torch.long,
        torch.float,
    ]


def test_one_tensor_may_be_skipped_in_one_place_and_moved_in_another():
    tensor = numbers()
    for batch in (
        {"x": tensor, "y": tensor},
        Columns(["x", "y"], [tensor, tensor]),
        collections.UserDict(x=tensor, y=tensor),
    ):
        moved = ferry.to(batch, DEVICE, skip_keys=["x"])
        assert moved["x"] is tensor and moved["y"].device == DEVICE


def test_return_types_keep_their_class():
    moved = ferry.to(numbers().view(2, 3).max(0), DEVICE)
    assert type(moved) is torch.return_types.max and moved.indices.device == DEVICE


@pytest.mark.filterwarnings("ignore:The tensors in")
def test_leaves_stay_as_they_are():
    leaves = [torch.nn.Linear, {numbers()}, collections.UserList([numbers()]), range(3), iter([numbers()])]
    moved = ferry.to([numbers(), *leaves], DEVICE)
    assert all(got is leaf for got, leaf in zip(moved[1:], leaves, strict=True))


def test_own_to_is_called_once_with_the_device_alone():
    calls = []

    @dataclasses.dataclass
    class Graph:
        nodes: torch.Tensor

        def to(self, *args, **kwargs):
            calls.append((args, kwargs, torch.sim.current_stream(DEVICE)))

    graph, stream = Graph(numbers()), torch.sim.Stream(DEVICE)
    batch = {"a": graph, "b": [graph]}
    with torch.sim.stream(stream):
        assert ferry.to(batch, "sim", dtype={"a": torch.half}) is batch
    assert calls == [((DEVICE,), {}, stream)]


def test_tokenizer_output_is_coalesced_unless_a_subclass_has_its_own_to():
    transformers = pytest.importorskip("transformers")

    class Custom(transformers.BatchEncoding):
        def to(self, device):
            return "custom"

    for kind in (transformers.BatchEncoding, transformers.BatchFeature):
        batch = kind({"ids": torch.arange(4), "mask": numbers()})
        with counted() as calls:
            moved = ferry.to(batch, DEVICE)
        assert calls["h2d"] == 1 and type(moved) is kind and moved["ids"].device == DEVICE and batch["ids"].is_cpu
    assert ferry.to(Custom({"ids": torch.arange(4)}), DEVICE) == "custom"


def test_a_model_output_agrees_by_key_and_attribute_under_options():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    output = outputs.CausalLMOutput(loss=numbers(1), logits=numbers())
    moved = ferry.to(output, DEVICE, dtype={"logits": torch.half}, skip_keys=["loss"])
    assert moved.logits is moved["logits"] and moved.logits.dtype == torch.half
    assert moved.loss is moved["loss"] is output.loss


def test_a_configuration_that_knows_its_parent_is_no_cycle():
    parent = Columns(["child"], [Columns(["rate"], [0.1])])
    parent["child"].parent = parent
    assert ferry.to([parent, numbers()], DEVICE)[0] is parent


def test_a_mapping_that_derives_its_items_moves_with_its_attributes():
    class Rows(collections.abc.Mapping):
        def __init__(self, table, count):
            self.table, self.count = table, count

        def __getitem__(self, row):
            return self.table[row]

        def __iter__(self):
            return iter(range(self.count))

        def __len__(self):
            return self.count

    assert torch.equal(ferry.to(Rows(numbers().view(2, 3), 2), DEVICE)[1].cpu(), numbers(3, 4))


def test_a_mapping_that_cannot_be_rebuilt_says_what_to_do():
    class Locked(Vault):
        def __init__(self, items, key):
            super().__init__(items)

    with pytest.raises(TypeError, match=r"Locked.*torchferry\.register.*batch\[0\]"):
        ferry.to([Locked({"x": numbers()}, "key")], DEVICE)


@pytest.mark.parametrize("method", ["items", "__iter__", "__getitem__"])
def test_a_mappings_own_error_comes_through(method):
    def fail(*args):
        raise ArithmeticError("offline")

    broken = type("Broken", (Vault,), {method: fail})({"x": numbers()})
    with pytest.raises(ArithmeticError, match=r"offline \(at batch\['remote'\]\)"):
        ferry.to({"remote": broken}, DEVICE)


def test_a_container_that_is_emptied_during_the_walk_moves_as_it_was_entered():
    class Saboteur(Vault):
        def items(self):
            batch.clear()
            return super().items()

    class Late:
        def to(self, device):
            inner.clear()

    inner = {"x": numbers(), "late": Late()}
    batch = [numbers(), Saboteur({"x": numbers()}), inner, numbers(2)]
    moved = ferry.to(batch, DEVICE)
    assert [tensor.device for tensor in (moved[0], moved[1]["x"], moved[2]["x"], moved[3])] == [DEVICE] * 4


def test_another_thread_may_change_the_containers():
    items, table, stop = [], {}, threading.Event()

    def churn():
        while not stop.is_set():
            for index in range(20):
                items.append(torch.full((3,), 7.0))
                table[index] = [torch.full((3,), 7.0)]
            items.clear()
            table.clear()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(60):
            its_items, its_table = ferry.to([items, table], DEVICE)
            for tensor in [*its_items, *(row[0] for row in list(its_table.values()))]:
                assert torch.equal(tensor.cpu(), torch.full((3,), 7.0))
    finally:
        stop.set()
        thread.join()


def test_register_checks_its_arguments_and_its_flatten():
    class Box:
        pass

    with pytest.raises(TypeError, match="takes a class"):
        ferry.register(Box(), len, len)
    with pytest.raises(TypeError, match="callable"):
        ferry.register(Box, None, len)
    with pytest.raises(ValueError, match="built in"):
        ferry.register(dict, len, len)
    for cls in (object, torch.nn.Parameter, range):
        with pytest.raises(ValueError, match="cannot be entered"):
            ferry.register(cls)
    ferry.register(Box, lambda box: [1, 2, 3], len)
    with pytest.raises(TypeError, match=r"\(children, context\)"):
        ferry.to(Box(), DEVICE)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "sim:9"}, RuntimeError, "last sim device is sim:3"),
        ({"device": "gpu"}, RuntimeError, "gpu"),
        ({"device": "xpu:0"}, RuntimeError, "no xpu device"),
        ({"device": None}, TypeError, "device must be"),
        ({"device": torch.half}, TypeError, "device must be"),
        ({"dtype": torch.int8}, ValueError, "floating-point"),
        ({"dtype": {"x": torch.complex64}}, ValueError, "floating-point"),
        ({"dtype": "half"}, TypeError, "torch.dtype"),
        ({"skip_keys": 3}, TypeError, "skip_keys"),
        ({"skip_keys": [[]]}, TypeError, "skip_keys"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ferry.to({"x": numbers()}, **{"device": DEVICE, **arguments})


class View(collections.abc.Mapping):
    def __init__(self, stored, tag=None, getter=None):
        self.stored, self.tag, self.getter = stored, tag, getter

    def __getitem__(self, key):
        return self.getter(self.stored[key]) if self.getter else self.stored[key]

    def __iter__(self):
        return iter(self.stored)

    def __len__(self):
        return len(self.stored)


def test_mappings_keep_their_state_whatever_their_getters_do():
    shared = {"x": numbers()}
    views = [
        View(shared, "a"),
        View(shared, "b"),
        View({"x": numbers()}, "c", lambda x: x * 2),
        View({"x": [numbers()]}, "d", list),
    ]
    moved = ferry.to(views, DEVICE)
    assert [view.tag for view in moved] == list("abcd") and moved[0].stored is moved[1].stored
    assert torch.equal(moved[2]["x"].cpu(), numbers() * 2) and moved[3]["x"][0].device == DEVICE


def test_hidden_items_move_beside_a_tensor_attribute():
    vault = Vault({"x": [numbers()]})
    vault.weights, vault.name = numbers(), "kept"
    moved = ferry.to(vault, DEVICE)
    assert moved["x"][0].device == moved.weights.device == DEVICE and moved.name == "kept"


def test_a_dict_subclass_without_tensors_may_know_its_parent():
    class Section(dict):
        pass

    root = Section(child=Section(rate=0.1))
    root["child"].parent = root
    assert ferry.to([root, numbers()], DEVICE)[0] is root


def test_what_a_cast_by_key_does_not_touch_still_moves_once():
    shared = [torch.arange(3)]
    moved = ferry.to({"a": shared, "b": shared}, DEVICE, dtype={"a": torch.half})
    assert moved["a"][0] is moved["b"][0]


def test_a_user_dict_is_one_level_and_its_attributes_are_keys():
    deep = functools.reduce(lambda value, _: collections.UserDict(x=value), range(200), numbers())
    deep.raw = numbers()
    assert ferry.to(deep, DEVICE, skip_keys="raw").raw is deep.raw


def test_keys_that_hold_one_object_are_not_compared_pairwise():
    class Key(int):
        comparisons = 0
        __hash__ = int.__hash__

        def __eq__(self, other):
            Key.comparisons += 1
            return int(self) == int(other)

    tensor, keys = numbers(), list(map(Key, range(500)))
    moved = ferry.to(View(dict.fromkeys(keys, tensor)), DEVICE, skip_keys=[keys[7]])
    assert Key.comparisons <= len(keys)
    assert moved[7] is tensor and moved[0] is moved[499] and moved[0].device == DEVICE


def test_a_configuration_is_not_evaluated():
    settings = configparser.ConfigParser()
    settings.read_string("[run]\nrate = %(missing)s")
    for move in (ferry.to, lambda batch, device: next(iter(ferry.prefetch([batch], device)))):
        moved = move([settings, settings["run"], numbers()], DEVICE)
        assert moved[0] is settings and moved[1] is settings["run"]


@pytest.mark.parametrize(
    "hide",
    [
        lambda tensor: tensor,
        lambda tensor: [{"boxes": (tensor,)}],
        lambda tensor: types.SimpleNamespace(names=["road"] * 1000, inner=tensor),
    ],
    ids=["attribute", "containers", "object"],
)
@pytest.mark.parametrize("slots", [{}, {"__slots__": ("held", "owner")}], ids=["dict", "slots"])
def test_tensors_that_stay_behind_get_one_warning_per_class(hide, slots):
    cls = type("Scene", (), slots)
    empty, scene = cls(), cls()
    scene.held, scene.owner = hide(numbers()), scene
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ferry.to({"scene": scene}, DEVICE, skip_keys="scene")
        ferry.to(scene, "cpu")
        ferry.compat.send_to_device([scene], DEVICE)
        assert not caught
        for _ in range(2):
            assert ferry.to({"scenes": [empty, scene, scene]}, DEVICE)["scenes"][1] is scene
    (warning,) = caught
    assert "batch['scenes'][1]" in str(warning.message) and "torchferry.register(Scene)" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.filterwarnings("error")
def test_code_and_a_mappings_storage_get_no_warning():
    def function():
        pass

    function.cache = numbers()
    holder = type("Holder", (), {"weights": numbers()})
    mapping = Vault({})
    mapping.safe = holder()
    mapping.safe.items = {"x": numbers()}
    assert ferry.to([function, holder, torch, mapping], DEVICE)[3]["x"].device == DEVICE


@pytest.mark.filterwarnings("error:The tensors in")
def test_a_key_value_cache_is_meant_to_stay():
    cache = type("Cache", (pytest.importorskip("transformers").DynamicCache,), {})()
    cache.update(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2), 0)
    assert ferry.to([cache, numbers()], DEVICE)[0] is cache


def test_a_later_registration_replaces_an_earlier_one():
    class Pair:
        def __init__(self, first, second):
            self.first, self.second = first, second

    pair = Pair(numbers(), numbers())
    ferry.register(Pair, lambda pair: ([pair.first], pair.second), lambda moved, second: Pair(*moved, second))
    assert ferry.to(pair, DEVICE).second.is_cpu
    ferry.register(Pair)
    assert ferry.to(pair, DEVICE).second.device == DEVICE


def test_a_subclass_with_its_own_torch_function_gets_what_to_gives():
    class Audited(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if func is torch.Tensor.to:
                result.trail = [*args[0].trail, "to"]
            return result

    class Inherits(Audited):
        pass

    class Disabled(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    source = numbers().as_subclass(Inherits)
    source.trail = ["load"]
    for audited, plain in (
        ferry.to([source, numbers().as_subclass(Disabled)], DEVICE),
        *ferry.prefetch([[source, numbers().as_subclass(Disabled)]], DEVICE),
    ):
        assert (audited.trail, source.trail, audited.device) == (["load", "to"], ["load"], DEVICE)
        assert type(plain) is torch.Tensor and torch.equal(plain.cpu(), numbers())


def test_a_packed_sequence_is_coalesced_unless_a_subclass_has_its_own_to():
    class Custom(PackedSequence):
        def to(self, device):
            return "custom"

    packed = pack_sequence([numbers(2), numbers(4)], enforce_sorted=False)
    with counted() as calls:
        moved = ferry.to(packed, DEVICE)
    assert calls["h2d"] == 1 and type(moved) is PackedSequence
    torch.testing.assert_close(tuple(moved), tuple(packed.to(DEVICE)))
    assert ferry.to(moved, DEVICE) is moved and ferry.to(Custom(*packed), DEVICE) == "custom"
    (snapshot,) = ferry.prefetch([packed], DEVICE, thread=True)
    packed.batch_sizes.zero_()
    assert snapshot.batch_sizes.tolist() == [2, 2, 1, 1]
