import gc
import threading
import types
import weakref

import pytest

from torchferry._support.patches import Patches, on_this_thread


class Owner:
    shared = "of the class"

    def __setattr__(self, name, value):
        raise AssertionError

    @classmethod
    def name(cls):
        return cls.__name__


def test_undo_puts_back_what_each_kind_of_owner_had():
    instance, module, table = Owner(), types.ModuleType("module"), {"key": 1}
    with Patches() as patches:
        patches.set(instance, "shared", "first")
        patches.set(instance, "shared", "second")
        patches.set(module, "added", 2)
        patches.set(table, "key", 3)
        patches.wrap(Owner, "name", lambda original, cls: original(cls).upper())
        assert (instance.shared, module.added, table, Owner.name()) == ("second", 2, {"key": 3}, "OWNER")
        assert patches.unpatched(instance) == {}
    assert (vars(instance), hasattr(module, "added"), table, Owner.name()) == ({}, False, {"key": 1}, "Owner")


def test_what_another_has_set_meanwhile_stays():
    table = {"key": "original"}
    with Patches() as patches:
        patches.set(table, "key", "ours")
        table["key"] = "theirs"
    assert table == {"key": "theirs"}


def test_a_wrapper_that_someone_has_kept_is_the_original_afterwards():
    table = {"function": lambda: "original"}
    with Patches() as patches:
        patches.wrap(table, "function", lambda original: "wrapped")
        kept = table["function"]
        assert kept() == "wrapped"
    assert kept() == "original"


def test_other_threads_can_be_left_out():
    table, seen = {"function": lambda: "original"}, []
    with Patches() as patches:
        patches.wrap(table, "function", on_this_thread(lambda original: "wrapped"))
        other = threading.Thread(target=lambda: seen.append(table["function"]()))
        other.start()
        other.join()
        assert [*seen, table["function"]()] == ["original", "wrapped"]


@pytest.mark.parametrize("undo", [True, False])
def test_an_owner_is_not_kept_alive(undo):
    patches, owner = Patches(), Owner()
    patches.set(owner, "name", 1)
    alive = weakref.ref(owner)
    del owner
    gc.collect(0)
    if undo:
        patches.undo()
    assert alive() is None and not patches.has(Owner(), "name")
