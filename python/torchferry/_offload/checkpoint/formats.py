"""Lists the tensors of one file, written by safetensors or by `torch.save`, without reading their values."""

import json
import math
import os
import pickle
import struct
import sys
import warnings
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchferry import _C
from torchferry._adapters.torch.archives import bytes_in_archive, load_without_values, offset_in_archive
from torchferry._offload.checkpoint.contents import Contents, contents_of_mapping
from torchferry._offload.checkpoint.recipe import Recipe, in_file

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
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
    start = _bytes_at(file, 0, min(file.size, 32))
    if start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80")):
        return _torch_contents(path, file)
    if start.startswith(b"GGUF"):
        raise ValueError(
            f"{path} is a GGUF file. Load it with diffusers' from_single_file or transformers' gguf_file, and offload "
            "that model without a checkpoint."
        )
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, without the weights. Run `git lfs pull` in its folder.")
    try:
        return _safetensors_contents(path, file, int.from_bytes(start[:8], "little"))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


def _bytes_at(file: _C.CheckpointFile, offset: int, size: int) -> bytes:
    data = bytearray(size)
    if size > 0:
        _C.read_ranges([file.range(offset, size)], torch.frombuffer(data, dtype=torch.uint8))
    return bytes(data)


def _safetensors_contents(path: Path, file: _C.CheckpointFile, header_bytes: int) -> Contents:
    """safetensors' own reader gives no offsets, and maps the whole file."""
    data_start = 8 + header_bytes
    if header_bytes > _LARGEST_HEADER or data_start > file.size:
        raise ValueError("it has no complete header")
    header = json.loads(_bytes_at(file, 8, header_bytes))
    metadata = header.pop("__metadata__", None) or {}
    contents, end = Contents(), 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, next_end = entry["data_offsets"]
        if begin != end or not all(type(size) is int and 0 <= size <= sys.maxsize for size in entry["shape"]):
            raise ValueError(f"the offset or the shape of {key!r} is wrong")
        storage, end = file.range(data_start + begin, next_end - begin), next_end
        if entry["dtype"] in _DTYPES and math.prod(entry["shape"]) * _DTYPES[entry["dtype"]].itemsize != storage.bytes:
            raise ValueError(f"the size of {key!r} does not fit its shape")
        contents.makers[key] = partial(_safetensors_recipe, path, key, entry, storage)
    if data_start + end != file.size:
        raise ValueError("it goes on after its last tensor")
    # `save_model` writes one of several tied tensors, and notes the other names.
    contents.ties = {name: key for name, key in metadata.items() if key in header and name not in header}
    return contents


def _safetensors_recipe(path: Path, key: str, entry: dict[str, Any], storage: _C.FileRange) -> Recipe:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"{path} has it in the unknown dtype {entry['dtype']}.")
    return in_file(key, torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta"), storage)


def _torch_contents(path: Path, file: _C.CheckpointFile) -> Contents:
    try:
        if (contents := _archive_contents(file)) is not None:
            return contents
        state = _require_mapping(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged, or torch.load refuses it with weights_only, for the objects in it or for the format "
            "from before torch 1.6. If you trust it, load it yourself and pass the state dict."
        ) from error
    except Exception as error:  # unpickling a damaged file can raise anything
        raise ValueError(f"{path} is truncated or is not a state dict saved by torch: {error}") from error
    warnings.warn(
        f"{path} has a format from which single tensors cannot be read, so all of it stays in host memory. Save it "
        "again as safetensors.",
        stacklevel=2,
    )
    return contents_of_mapping(state)


def _require_mapping(state: object) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(f"it holds a {type(state).__name__}")
    return state


def _archive_contents(file: _C.CheckpointFile) -> Contents | None:
    """None unless every tensor lies in the file as it does in memory: not before torch 1.6, or once recompressed."""
    if _bytes_at(file, 0, 2) != b"PK":
        return None
    opened = Path(f"/proc/self/fd/{file.descriptor}")  # another file may have taken the name by now
    with zipfile.ZipFile(opened) as archive:
        entries = archive.infolist()
        if any(one.compress_type != zipfile.ZIP_STORED for one in entries) or any(
            one.filename.endswith("/byteorder") and archive.read(one) != sys.byteorder.encode() for one in entries
        ):
            return None
    sizes = {}  # of the archive's records, by their offsets
    for entry in entries:
        name_bytes, extra_bytes = struct.unpack("<26xHH", _bytes_at(file, entry.header_offset, 30))
        sizes[entry.header_offset + 30 + name_bytes + extra_bytes] = entry.file_size

    contents = Contents()
    recipes: dict[Any, Recipe] = {}  # tied tensors get the same one
    for key, tensor in _require_mapping(load_without_values(opened)).items():
        if not isinstance(key, str) or not isinstance(tensor, torch.Tensor):
            contents.update(contents_of_mapping({key: tensor}))
            continue
        offset = offset_in_archive(tensor)
        if offset is None or sizes.get(offset) != bytes_in_archive(tensor):
            return None
        geometry = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        like = torch.empty(sizes[offset] // tensor.itemsize, dtype=tensor.dtype, device="meta").as_strided(*geometry)
        identity = (offset, tensor.dtype, geometry) if tensor.numel() > 0 else key
        recipe = recipes.setdefault(identity, in_file(key, like, file.range(offset, sizes[offset])))
        contents.makers[key] = partial(lambda known: known, recipe)
    return contents
