"""Awkward containers. Each entry wraps a value, and says how to get it back."""

import collections
import collections.abc
import dataclasses
import types
import typing

import torchferry as ferry


def refuse(*args, **kwargs):
    raise AssertionError("user code ran during a rebuild")


def sealed(obj, *methods):
    """Makes the class of `obj` fail if it is constructed again."""
    for name in methods or ("__init__",):
        setattr(type(obj), name, refuse)
    return obj


class Named(typing.NamedTuple):
    x: object
    to: str = "a field, not a method"


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Columns(collections.abc.Mapping):
    """Keeps keys and values apart."""

    def __init__(self, names, cells):
        self.names, self.cells = names, cells

    def __getitem__(self, key):
        return self.cells[self.names.index(key)]

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


class Vault(collections.abc.Mapping):
    """Keeps its items inside an object that the walk does not enter."""

    def __init__(self, items):
        self.safe = types.SimpleNamespace(items=dict(items))

    def __getitem__(self, key):
        return self.safe.items[key]

    def __iter__(self):
        return iter(self.safe.items)

    def __len__(self):
        return len(self.safe.items)


class Crate:
    def __init__(self, x, label):
        self.x, self.label = x, label

    to = refuse


ferry.register(Crate, lambda crate: ([crate.x], crate.label), lambda children, label: Crate(*children, label))


@ferry.register
class Record(types.SimpleNamespace):
    to = refuse


def registered_subclass(value):
    class Labelled(Record):
        __slots__ = ("label", "unset")

    return sealed(Labelled(x=value, note="kept"))


def registered_slots(value):
    @ferry.register
    class Point:
        __slots__ = ("unset", "x")

    point = Point()
    point.x = value
    return sealed(point, "__setattr__")


def tuple_subclass(value):
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    pair = Pair(value, "second")
    pair.note = "kept"
    return sealed(pair, "__new__")


def named_subclass(value):
    class Noted(Named):
        pass

    named = Noted(value)
    named.note = "kept"
    return named


def named_with_constructor(value):
    class Labelled(collections.namedtuple("Fields", "x label")):
        __slots__ = ()

        def __new__(cls, x, label):
            return super().__new__(cls, x, f"constructed {label}")

    return Labelled(value, "once")


def slotted_list(value):
    class Clip(list):
        __slots__ = ("__fps", "unset")

        def __init__(self):
            super().__init__([value])
            self.__fps = 30

    return sealed(Clip())


def deque_subclass(value):
    class Window(collections.deque):
        pass

    return sealed(Window([value], maxlen=3))


def read_only_dict(value):
    class Frozen(dict):
        __setitem__ = __setattr__ = update = refuse

    return sealed(Frozen(x=value))


def reordered(value):
    items = collections.OrderedDict(x=value, y=1)
    items.move_to_end("x")
    return items


def state_dict(value):
    items = collections.OrderedDict(x=value)
    items.note = "kept, as a state dict's _metadata must be"
    return items


def dataclass_with(**options):
    def make(value):
        @dataclasses.dataclass(**options)
        class Sample:
            x: object
            size: int = dataclasses.field(default=2, init=False)

        return sealed(Sample(value))

    return make


@dataclasses.dataclass
class Failure(Exception):
    x: object


def outline(obj):
    """All that must survive a move, apart from the tensors."""
    keys = list(obj) if isinstance(obj, collections.abc.Mapping) else None
    size = len(obj) if isinstance(obj, collections.abc.Sized) else None
    extras = [getattr(obj, name, None) for name in ("note", "_Clip__fps", "maxlen", "default_factory", "size", "label")]
    return type(obj), keys, size, extras, hasattr(obj, "unset")


def by_index(obj):
    return obj[0]


def by_key(obj):
    return obj["x"]


def by_name(obj):
    return obj.x


# name: (wrap, unwrap, the path of the value, whether "x" is a key)
CONTAINERS = {
    "list": (lambda value: [value, None], by_index, "[0]", False),
    "tuple": (lambda value: (value,), by_index, "[0]", False),
    "named tuple": (Named, by_name, ".x", True),
    "named tuple with attributes": (named_subclass, by_name, ".x", True),
    "named tuple with a constructor": (named_with_constructor, by_name, ".x", True),
    "tuple subclass": (tuple_subclass, by_index, "[0]", False),
    "slotted list": (slotted_list, by_index, "[0]", False),
    "deque": (deque_subclass, by_index, "[0]", False),
    "dict": (lambda value: {"y": "text", "x": value}, by_key, "['x']", True),
    "read-only dict": (read_only_dict, by_key, "['x']", True),
    "attribute dict": (lambda value: AttributeDict(x=value), by_name, "['x']", True),
    "ordered dict": (reordered, by_key, "['x']", True),
    "ordered dict with attributes": (state_dict, by_key, "['x']", True),
    "default dict": (lambda value: collections.defaultdict(list, x=value), by_key, "['x']", True),
    "counter": (lambda value: collections.Counter({"x": value}), by_key, "['x']", True),
    "user dict": (lambda value: collections.UserDict(x=value, data=1), by_key, "['x']", True),
    "chain map": (lambda value: collections.ChainMap({"y": 1}, {"x": value}), by_key, "['x']", True),
    "mapping proxy": (lambda value: types.MappingProxyType({"x": value}), by_key, "['x']", True),
    "columns": (lambda value: Columns(["y", "x"], [1, value]), by_key, "['x']", True),
    "vault": (lambda value: Vault({"x": value}), by_key, "['x']", True),
    "dataclass": (dataclass_with(), by_name, ".x", True),
    "frozen slotted dataclass": (dataclass_with(frozen=True, slots=True), by_name, ".x", True),
    "exception dataclass": (Failure, by_name, ".x", True),
    "registered": (lambda value: Crate(value, "label"), by_name, "[0]", False),
    "subclass of a registered namespace": (registered_subclass, by_name, ".x", True),
    "registered slots": (registered_slots, by_name, ".x", True),
}
