"""Lists the tensors of one file, written by safetensors or by `torch.save`, without reading their values."""

import json
import math
import os
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchferry import _C
from torchferry._adapters.cpython import warn_caller
from torchferry._adapters.torch.archives import bytes_in_archive, load_without_values, offset_in_archive
from torchferry._offload.checkpoint.contents import Contents, contents_of_mapping, raise_again
from torchferry._offload.checkpoint.deferred import defer
from torchferry._offload.checkpoint.recipe import Recipe, in_file

LARGEST_LISTING = 100_000_000  # bytes of a header, an index or a pickle; safetensors has this limit itself
_MOST_DIMENSIONS = 64
_USUAL_ZIP_FLAGS = 0x808  # sizes after the data, and names in UTF-8
_DTYPES_NOT_IN_TORCH = ("F6_E2M3", "F6_E3M2")
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def contents_of_file(path: Path) -> Contents:
    file = _C.CheckpointFile(os.fsencode(path))
    start = bytes_at(file, 0, min(file.size, 32))
    if start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80")):
        return _torch_contents(path, file)
    if start.startswith(b"GGUF"):
        raise ValueError(f"{path} is a GGUF file. Load it with torchferry.from_pretrained, and not as a checkpoint.")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, without the weights. Run `git lfs pull` in its folder.")
    try:
        return _safetensors_contents(file, int.from_bytes(start[:8], "little"))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


def bytes_at(file: _C.CheckpointFile, offset: int, size: int) -> bytes:
    data = bytearray(size)
    if size > 0:
        _C.read_ranges([file.range(offset, size)], torch.frombuffer(data, dtype=torch.uint8))
    return bytes(data)


def _safetensors_contents(file: _C.CheckpointFile, header_bytes: int) -> Contents:
    """safetensors' own reader gives no offsets, and maps the whole file."""
    data_start = 8 + header_bytes
    if data_start > file.size:
        raise ValueError("it has no complete header")
    if header_bytes > LARGEST_LISTING:
        raise ValueError(f"its header exceeds {LARGEST_LISTING:,} bytes")
    header = json.loads(bytes_at(file, 8, header_bytes).decode())
    metadata = header.pop("__metadata__", None)
    if not all(type(value) is str for value in ({} if metadata is None else metadata).values()):
        raise ValueError("its metadata is not text")
    contents, end = Contents(), 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (begin, next_end), shape = entry["data_offsets"], entry["shape"]
        if type(shape) is not list or len(shape) > _MOST_DIMENSIONS:
            raise ValueError(f"the shape of {key!r:.200} is no list of at most {_MOST_DIMENSIONS} sizes")
        if begin != end or not all(
            type(size) is int and 0 <= size <= sys.maxsize for size in (*shape, begin, next_end)
        ):
            raise ValueError(f"the offset or the shape of {key!r:.200} is wrong")
        storage, end = file.range(data_start + begin, next_end - begin), next_end
        contents.makers[key] = _safetensors_maker(key, entry["dtype"], shape, storage)
    if data_start + end != file.size:
        raise ValueError("it goes on after its last tensor")
    # `save_model` writes one of several tied tensors, and notes the other names.
    contents.ties = {name: key for name, key in (metadata or {}).items() if key in header and name not in header}
    return contents


def _safetensors_maker(key: str, name: str, shape: list[int], storage: _C.FileRange) -> Callable[[], Recipe]:
    if name in _DTYPES_NOT_IN_TORCH:
        return partial(raise_again, ValueError(f"torch has no dtype for its {name}."))
    if name not in _DTYPES:
        raise ValueError(f"{key!r:.200} has the unknown dtype {name!r:.40}")
    if name == "F4" and shape and shape[-1] % 2 == 0:  # one element of torch's holds two
        shape = [*shape[:-1], shape[-1] // 2]
    elif name == "F4":
        raise ValueError(f"the last size of {key!r:.200} is odd")
    if math.prod(shape) * _DTYPES[name].itemsize != storage.bytes:
        raise ValueError(f"the size of {key!r:.200} does not fit its shape")
    return lambda: in_file(key, torch.empty(shape, dtype=_DTYPES[name], device="meta"), storage)


def _torch_contents(path: Path, file: _C.CheckpointFile) -> Contents:
    try:
        if (contents := _archive_contents(file)) is not None:
            return contents
        state = _require_mapping(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"holds a {refused[1]:.200}, which torch.load refuses with weights_only"
            if refused
            else "is damaged, or weights_only refuses its objects or its format from before torch 1.6"
        )
        raise ValueError(f"{path} {cause}. If you trust it, load it yourself and pass the state dict.") from error
    except Exception as error:  # unpickling a damaged file can raise anything
        raise ValueError(f"{path} is truncated or is not a state dict saved by torch: {error}") from error
    warn_caller(
        f"{path} has a format from which single tensors cannot be read, or a tensor that is not plain and dense, so "
        "all of it stays in host memory. Save it again as safetensors."
    )
    return contents_of_mapping(state)


def _require_mapping(state: object) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(f"it holds a {type(state).__name__}")
    return state


def _archive_contents(file: _C.CheckpointFile) -> Contents | None:
    """None unless every tensor lies in the file as it does in memory: not before torch 1.6, or once recompressed."""
    if bytes_at(file, 0, 2) != b"PK":
        return None
    opened = Path(f"/proc/self/fd/{file.descriptor}")  # another file may have taken the name by now
    with zipfile.ZipFile(opened) as archive:
        entries = archive.infolist()
    # Without the values, torch works the offsets out from the order of the records, and looks up no name.
    folder = entries[0].filename.partition("/")[0]
    names = [one.filename for one in entries if one.filename.startswith(f"{folder}/data/")]
    is_in_order = names == [f"{folder}/data/{number}" for number in range(len(names))]
    if not is_in_order and any(one.filename == f"{folder}/.format_version" for one in entries):
        return None
    sizes = {}  # of the archive's records, by their offsets
    for entry in entries:
        if entry.filename.endswith(".pkl") and entry.file_size > LARGEST_LISTING:
            raise ValueError(f"its pickle exceeds {LARGEST_LISTING:,} bytes")
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & ~_USUAL_ZIP_FLAGS:
            return None
        mark, name_bytes, extra_bytes = struct.unpack("<4s22xHH", bytes_at(file, entry.header_offset, 30))
        if mark != b"PK\x03\x04" or entry.compress_size != entry.file_size or entry.volume != 0:
            raise ValueError(f"its record {entry.filename!r:.200} is damaged")
        offset = entry.header_offset + 30 + name_bytes + extra_bytes
        sizes[offset] = entry.file_size if entry.filename.startswith(f"{folder}/data/") else -1
        # zipfile would check the record's CRC, which torch need not write.
        if (
            entry.filename.endswith("/byteorder")
            and bytes_at(file, offset, min(entry.file_size, 8)) != sys.byteorder.encode()
        ):
            return None
    try:
        state = load_without_values(opened)
    except pickle.UnpicklingError:
        raise
    except Exception:  # as for a sparse tensor; if the file is damaged, loading it will say so
        return None
    try:
        return contents_of_mapping(_require_mapping(_Archive(file, sizes).deferred(state)), True)
    except _NotPlainBytesError:
        return None


class _NotPlainBytesError(Exception):
    pass


class _Archive:
    """Puts deferred tensors in the place of those that were loaded without their values."""

    def __init__(self, file: _C.CheckpointFile, sizes: dict[int, int]) -> None:
        self._file, self._sizes = file, sizes
        self._recipes: dict[Any, Recipe] = {}  # tied tensors get the same one
        self._seen: dict[int, Any] = {}  # a pickle may refer to one container many times

    def deferred(self, value: Any, key: str = "") -> Any:
        if isinstance(value, torch.Tensor):
            return defer(self._recipe(value, key))
        if id(value) not in self._seen and isinstance(value, dict | list | tuple | set):
            self._seen[id(value)] = value
            if isinstance(value, dict):
                for name, one in list(value.items()):  # a Counter's `update` would add
                    value[name] = self.deferred(one, str(name))
            elif type(value) is list:
                value[:] = [self.deferred(one, key) for one in value]
            elif type(value) in (tuple, set):
                self._seen[id(value)] = type(value)(self.deferred(one, key) for one in value)
                self._seen[-id(value)] = value  # so that its id is not reused
        return self._seen.get(id(value), value)

    def _recipe(self, tensor: torch.Tensor, key: str) -> Recipe:
        offset = offset_in_archive(tensor)
        if offset is None or self._sizes.get(offset) != bytes_in_archive(tensor):
            raise _NotPlainBytesError
        size, geometry = self._sizes[offset], (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        like = torch.empty(size // tensor.itemsize, dtype=tensor.dtype, device="meta").as_strided(*geometry)
        identity = (offset, tensor.dtype, geometry) if tensor.numel() > 0 else key
        return self._recipes.setdefault(identity, in_file(key, like, self._file.range(offset, size)))
