"""Random nested inputs on which the libraries' own functions work, and a description by which results are compared."""

import dataclasses
import random
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, deque, namedtuple
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding, BatchFeature
from transformers.modeling_outputs import BaseModelOutput

Pair = namedtuple("Pair", ["left", "skipped"])
KEYS = ["a", "b", "skipped", 3, ("x", 1), None]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]


class Row(list):
    pass


class Record(tuple):
    pass


class AttributeDict(dict):
    def __init__(self, *args):
        super().__init__(*args)
        self.__dict__ = self


class Located(dict):
    """Its constructor derives attributes from the items."""

    def __init__(self, *args):
        super().__init__(*args)
        self.devices = [value.device for value in self.values() if isinstance(value, torch.Tensor)]
        self.owner = self


class View(Mapping):
    def __init__(self, entries):
        self._entries = dict(entries)

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class Frames(Sequence):
    __slots__ = ("_frames",)

    def __init__(self, frames):
        self._frames = tuple(frames)

    def __getitem__(self, index):
        return self._frames[index]

    def __len__(self):
        return len(self._frames)


@dataclasses.dataclass
class Sample:
    value: Any
    skipped: Any
    derived: Any = dataclasses.field(init=False)

    def __post_init__(self):
        self.derived = torch.ones(2)
        self.notes = [torch.zeros(1)]

    @cached_property
    def cached(self):
        return torch.ones(1)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: Any


class Movable:
    """Records how its `to` is called."""

    def __init__(self, tensor, calls=()):
        self.tensor, self.calls = tensor, calls

    def to(self, *args, **kwargs):
        return Movable(self.tensor.to(*args, **kwargs), (*self.calls, (args, kwargs)))


class InPlace:
    def __init__(self, tensor):
        self.tensor, self.calls = tensor, []

    def to(self, device):
        self.calls.append(device)
        self.tensor = self.tensor.to(device)
        return self


class MovableDict(dict):
    def to(self, device):
        return MovableDict(self, moved_to=device)


class Marked(torch.Tensor):
    pass


class Shedding(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Doubling(torch.Tensor):
    def to(self, *args, **kwargs):
        return self.as_subclass(torch.Tensor).to(*args, **kwargs) * 2


def patched(tensor):
    def to(*args, **kwargs):
        moved = torch.Tensor.to(tensor, *args, **kwargs).clone()
        moved.called_with = (args, kwargs)
        return moved

    tensor.to = to
    return tensor


class Batches:
    """The same seed gives equal batches that share nothing, since some `to` methods work in place."""

    def __init__(self, seed, sources):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.sources = sources
        self.made = []

    def tensor(self, dtype=None):
        choice = self.random.choice
        shape = choice([(), (0,), (5,), (3, 4), (2, 3, 2, 2), (70, 40)])
        tensor = (torch.rand(shape, generator=self.generator) * 9).to(dtype or choice(DTYPES))
        source = choice(self.sources)
        tensor = tensor.pin_memory() if source == "pinned" else tensor.to(source)
        if tensor.dim() < 2:
            return tensor
        return choice([tensor, tensor, tensor.transpose(0, 1), tensor[:, ::2], tensor[:1].expand(shape)])

    def floats(self):
        return self.tensor(torch.float32)

    def leaf(self):
        if self.random.random() < 0.5:
            return self.tensor()
        return self.random.choice(
            [
                lambda: self.random.choice([None, 7, 2.5, "text", b"bytes", torch.float16, torch.Size([2, 3])]),
                lambda: self.random.choice([{1, 2}, np.arange(3), bytearray(b"ab")]),
                lambda: types.SimpleNamespace(tensor=self.tensor()),
                lambda: types.SimpleNamespace(to=lambda device: ["moved to", device]),
                lambda: Movable(self.floats()),
                lambda: InPlace(self.floats()),
                lambda: MovableDict(a=self.tensor()),
                lambda: patched(self.floats()),
                lambda: self.floats().as_subclass(self.random.choice([Marked, Shedding, Doubling])),
                lambda: self.floats().requires_grad_(),
                lambda: torch.nn.Parameter(self.floats(), requires_grad=self.random.random() < 0.5),
                lambda: torch.return_types.max([self.tensor(), self.tensor()]),
                lambda: pack_sequence([torch.ones(2, 1), torch.zeros(3, 1)], enforce_sorted=self.random.random() > 1),
                lambda: BatchEncoding({"a": self.tensor(), "skipped": self.tensor(), "b": [self.tensor()]}),
                lambda: BatchEncoding({"a": Movable(self.floats()), "b": patched(self.floats())}, n_sequences=1),
                lambda: BatchFeature({"a": self.floats(), "b": [self.tensor()], "skipped": {"a": self.tensor()}}),
                lambda: BaseModelOutput(last_hidden_state=self.floats(), attentions=(self.floats(),)),
            ]
        )()

    def batch(self, depth=3):
        if self.made and self.random.random() < 0.08:
            return self.random.choice(self.made)
        made = self.leaf() if depth == 0 or self.random.random() < 0.15 else self.container(depth - 1)
        self.made.append(made)
        return made

    def container(self, depth):
        count = self.random.randrange(5)
        form = self.random.randrange(8)
        if form < 3:
            cls = self.random.choice([list, list, tuple, tuple, Row, Record, deque, UserList, Frames])
            return cls([self.batch(depth) for _ in range(count)])
        if form < 7:
            mappings = [dict, dict, OrderedDict, AttributeDict, Located, UserDict, View, ChainMap]
            cls = self.random.choice([*mappings, types.MappingProxyType])
            keys = (
                self.random.sample(KEYS[:3], min(count, 3)) if cls is AttributeDict else self.random.sample(KEYS, count)
            )
            return cls({key: self.batch(depth) for key in keys})
        cls = self.random.choice([Pair, Pair, Sample, Slotted])
        made = cls(*(self.batch(depth) for _ in range(1 if cls is Slotted else 2)))
        if cls is Sample:
            assert made.cached is not None
        return made


def _has_identity(obj):
    """False for what is immutable, and so may be shared or rebuilt without anyone noticing."""
    mutable = torch.Tensor | list | dict | deque | UserDict | UserList | bytearray | np.ndarray | set
    return isinstance(obj, mutable | Sample | Slotted | Movable | InPlace | types.SimpleNamespace)


def describe(obj, seen):
    """Types, order, attributes, bytes and which objects are one, as data that `==` compares.

    Describing an input and then its result with one `seen` also shows what the two share.
    """
    if _has_identity(obj):
        if id(obj) in seen:
            return ("object", seen[id(obj)][0])
        seen[id(obj)] = (len(seen), obj)
    parts = [type(obj).__name__]
    if isinstance(obj, torch.Tensor):
        plain = obj.as_subclass(torch.Tensor).detach()
        parts += [obj.device, obj.dtype, obj.shape, obj.stride(), obj.requires_grad, obj.grad_fn is None]
        parts.append(None if obj.is_meta else plain.cpu().tolist())
    elif isinstance(obj, Mapping):
        parts.append([(key, describe(value, seen)) for key, value in obj.items()])
    elif isinstance(obj, Sequence) and not isinstance(obj, str | bytes):
        parts.append([describe(item, seen) for item in obj])
    elif isinstance(obj, Slotted):
        parts.append(describe(obj.value, seen))
    elif not hasattr(obj, "__dict__"):
        parts.append(repr(obj))
    if hasattr(obj, "__dict__") and not isinstance(obj, View | ChainMap):
        parts.append({name: describe(value, seen) for name, value in vars(obj).items()})
    return parts
