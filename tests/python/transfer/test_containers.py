"""One corpus of containers, crossed with every way to move and every option that depends on keys."""

import re

import pytest
import torch
from corpus import CONTAINERS, outline
from helpers import DEVICE, numbers

import torchferry as ferry

each_container = pytest.mark.parametrize(("wrap", "unwrap", "path", "keyed"), CONTAINERS.values(), ids=CONTAINERS)


def through_sink(obj):
    written = []
    with ferry.Sink(written.append) as sink:
        sink.put(obj)
    return ferry.to(written[0], DEVICE)


MOVERS = {
    "to": lambda obj: ferry.to(obj, DEVICE),
    "packed": lambda obj: ferry.to(obj, DEVICE, packed=True),
    "to_async": lambda obj: ferry.to_async(obj, DEVICE).result(),
    "prefetch": lambda obj: next(iter(ferry.prefetch([obj], DEVICE, thread=True))),
    "copied ahead": lambda obj: list(ferry.prefetch([None, obj], DEVICE))[1],
    "sink": through_sink,
}


@each_container
@pytest.mark.parametrize("move", MOVERS.values(), ids=MOVERS)
def test_it_comes_back_with_its_type_and_the_input_is_untouched(move, wrap, unwrap, path, keyed):
    tensor = numbers()
    inner = [tensor]
    batch = wrap(inner)
    before = outline(batch)
    moved = move(batch)
    assert outline(moved) == outline(batch) == before
    assert unwrap(moved)[0].device == DEVICE
    assert torch.equal(unwrap(moved)[0].cpu(), tensor)
    assert unwrap(batch) is inner and inner[0] is tensor


@each_container
def test_it_is_the_same_object_if_nothing_moved(wrap, unwrap, path, keyed):
    batch = wrap([numbers().to(DEVICE)])
    assert ferry.to(batch, DEVICE) is batch
    assert ferry.to_async(batch, DEVICE).result() is batch


@each_container
def test_a_repeated_object_moves_once(wrap, unwrap, path, keyed):
    tensor = numbers()
    shared = wrap(tensor)
    first, second, other, bare = ferry.to([shared, shared, wrap(tensor), tensor], DEVICE)
    assert first is second and first is not other
    assert unwrap(first) is unwrap(other) is bare


@each_container
def test_keys_select_what_is_skipped_and_cast(wrap, unwrap, path, keyed):
    tensor = numbers()
    skipped, _ = ferry.to([wrap(tensor), numbers()], DEVICE, skip_keys="x")
    assert (unwrap(skipped) is tensor) == keyed
    cast, bare = ferry.to([wrap(tensor), tensor], DEVICE, dtype={"x": torch.half, "data": torch.double})
    assert unwrap(cast).dtype == (torch.half if keyed else torch.float)
    assert bare.dtype == torch.float


@each_container
def test_an_error_names_the_path_and_keeps_its_type(wrap, unwrap, path, keyed):
    class Broken:
        def to(self, device):
            raise ZeroDivisionError("no way")

    with pytest.raises(ZeroDivisionError, match=re.escape(f"no way (at batch['targets']{path})")):
        ferry.to({"targets": wrap(Broken())}, DEVICE)


@each_container
def test_a_cycle_through_it_is_refused(wrap, unwrap, path, keyed):
    inner = [numbers()]
    batch = wrap(inner)
    inner.append(batch)
    with pytest.raises(ValueError, match="cycle"):
        ferry.to(batch, DEVICE)
