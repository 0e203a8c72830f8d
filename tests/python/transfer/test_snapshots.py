"""A sink, and a source that is run ahead, deliver the values of the moment also for what does not move."""

import array
import datetime
import enum
import pathlib
import threading
import types
import uuid
import warnings

import numpy
import pytest
import torch
from helpers import DEVICE, MODULE, PassesAttributesOn, numbers
from PIL import Image

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("error:torchferry cannot take a snapshot")


def through_a_sink(source, **options):
    gate, written = threading.Event(), []
    with ferry.Sink(lambda batch: gate.wait(20) and written.append(batch), **options) as sink:
        try:
            for batch in source:
                sink.put(batch)
        finally:
            gate.set()
    return written


WAYS = {
    "sink": through_a_sink,
    "thread": lambda source, **options: list(ferry.prefetch(source, DEVICE, thread=True, **options)),
    "inline": lambda source, **options: list(ferry.prefetch(source, DEVICE, thread=False, **options)),
}
every_way = pytest.mark.parametrize("deliver", WAYS.values(), ids=WAYS)


class Tagged(torch.Tensor):
    pass


def tagged(cls=Tagged):
    tensor = numbers().as_subclass(cls)
    tensor.tags = [0]
    return tensor


# name: (make, write, read)
BUFFERS = {
    "array": (lambda: numpy.zeros(2), numpy.ndarray.fill, lambda value: value[0]),
    "array of lists": (lambda: numpy.array([[0], None], object), lambda a, n: a[0].insert(0, n), lambda a: a[0][0]),
    "row of a table": (lambda: numpy.zeros(1, "i4,i4")[0], lambda v, n: v.__setitem__(0, n), lambda value: value[0]),
    "bytearray": (lambda: bytearray(1), lambda value, n: value.__setitem__(0, n), lambda value: value[0]),
    "array.array": (lambda: array.array("i"), lambda value, n: value.append(n), lambda value: value[-1]),
    "set": (set, set.add, max),
    "image": (lambda: Image.new("L", (1, 1)), lambda v, n: v.putpixel((0, 0), n), lambda v: v.getpixel((0, 0))),
    "attribute of a tensor": (tagged, lambda value, n: value.tags.append(n), lambda value: value.tags[-1]),
    "passed-on attribute": (
        lambda: tagged(PassesAttributesOn),
        lambda v, n: v.tags.append(n),
        lambda v: v.tags[-1],
    ),
}


@every_way
@pytest.mark.parametrize("skip_keys", [(), "buffer"])
@pytest.mark.parametrize(("make", "write", "read"), BUFFERS.values(), ids=BUFFERS)
def test_a_buffer_may_be_refilled(deliver, make, write, read, skip_keys):
    buffer = make()
    source = (write(buffer, step) or {"buffer": buffer} for step in range(3))
    assert [read(batch["buffer"]) for batch in deliver(source, skip_keys=skip_keys)] == [0, 1, 2]


@every_way
@pytest.mark.parametrize("home", ["cpu", DEVICE, torch.device(DEVICE.type, 2)])
def test_skipped_tensors_are_copied_where_they_are(deliver, home):
    index = torch.zeros(2, device=home)
    source = ({"x": index, "kept": [{"index": index.fill_(step)}]} for step in range(3))
    kept = [batch["kept"][0]["index"] for batch in deliver(source, skip_keys="kept", dtype=torch.half)]
    assert [(one.tolist(), one.device, one.dtype) for one in kept] == [
        ([n, n], index.device, index.dtype) for n in range(3)
    ]


def test_a_write_may_read_a_skipped_tensor_that_was_put_on_another_stream():
    written = []
    sink = ferry.Sink(lambda batch: written.append(batch["kept"].tolist()), skip_keys="kept")
    with ferry.sim.check(), sink, MODULE.stream(MODULE.Stream(DEVICE)):
        sink.put({"kept": numbers(2).to(DEVICE)})
    assert written == [[1, 2]]


@every_way
@pytest.mark.parametrize("kind", ["StaticCache", "DynamicCache"])
def test_a_key_value_cache_may_be_reused(deliver, kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1)
    cache = getattr(transformers, kind)(config=config, **({"max_cache_len": 3} if kind == "StaticCache" else {}))

    def source():
        for step in (1.0, 2.0, 3.0):
            states = torch.full((1, 1, 1, 4), step, device=DEVICE)
            cache.update(states, states, 0)
            yield {"cache": cache}

    layers = [batch["cache"].layers[0] for batch in deliver(source())]
    assert [layer.keys.sum().item() for layer in layers] == [4, 12, 24]
    device = torch.device("cpu") if deliver is through_a_sink else DEVICE
    assert {layer.values.device for layer in layers} == {layers[0].device} == {device}
    assert cache.layers[0].keys.device == cache.layers[0].device == DEVICE


@every_way
def test_constants_pass_as_they_are(deliver):
    constants = [pathlib.Path(), datetime.date.min, enum.Enum("Split", "A").A, torch.half, DEVICE, len, int, 1j]
    constants += [numpy.float32(1), range(2), frozenset(), object(), slice(1), ..., numbers, uuid.uuid4()]
    (delivered,) = deliver([constants])
    assert all(got is given for got, given in zip(delivered, constants, strict=True))


@every_way
def test_what_cannot_be_copied_gets_one_warning_with_its_path_and_register_protects_it(deliver):
    class Meter(types.SimpleNamespace):
        pass

    meter = Meter(total=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(batch["meter"] is meter for batch in deliver([{"meter": meter}] * 2))
    (warning,) = caught
    assert "the Meter at batch['meter']" in str(warning.message)
    ferry.register(Meter)
    assert [batch.total for batch in deliver(meter for meter.total in range(3))] == [0, 1, 2]


@every_way
def test_tensors_among_the_attributes_that_a_class_passes_on_are_copied_where_they_are(deliver):
    tensor = tagged(PassesAttributesOn)
    tensor.mask, tensor.itself = torch.zeros(2, device=torch.device(DEVICE.type, 2)), tensor
    source = (tensor.mask.fill_(step) is None or tensor for step in range(3))
    MODULE.synchronize(tensor.mask.device)
    with MODULE.stream(MODULE.Stream(tensor.mask.device)):
        masks = [(got.mask.tolist(), got.mask.device) for got in deliver(source)]
    assert masks == [([step, step], tensor.mask.device) for step in range(3)]


@every_way
def test_an_attribute_that_several_tensors_have_is_copied_once(deliver):
    tensors, table = [tagged(PassesAttributesOn) for _ in range(3)], numbers()
    for tensor in tensors:
        tensor.table = table
    (got,) = deliver([tensors])
    assert got[0].table is got[2].table is not table


@every_way
def test_an_object_that_is_hashed_by_a_key_is_no_constant(deliver):
    class Record:
        def __hash__(self):
            return 7

    with pytest.warns(UserWarning, match="snapshot of the Record"):
        deliver([Record()])
    generated = type("Generated", (), {"__hash__": eval("lambda self: 7", {})})  # its function has no module
    with pytest.warns(UserWarning, match="snapshot of the Generated"):
        deliver([generated()])


def test_an_own_to_of_a_source_that_is_run_ahead_gets_a_warning():
    class Own:
        def to(self, device):
            return "moved"

    with pytest.warns(UserWarning, match="snapshot of the Own"):
        assert list(ferry.prefetch([Own()], DEVICE, thread=False)) == ["moved"]


@every_way
def test_a_cycle_under_a_skipped_key_gets_a_warning(deliver):
    cycle = type("Ring", (list,), {})([numbers()])
    cycle.append(cycle)
    with pytest.warns(UserWarning, match=r"the Ring at batch\['graph'\]\[1\].*Pass a copy\.$"):
        (batch,) = deliver([{"graph": cycle}], skip_keys="graph")
    assert torch.equal(batch["graph"][0], numbers()) and batch["graph"][1] is cycle
