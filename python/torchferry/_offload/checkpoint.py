"""Opens a checkpoint as a lazy mapping from name to tensor."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

Tensors = Mapping[str, torch.Tensor]
Checkpoint = str | os.PathLike[str] | Tensors | None

# The pages of a mapped file count against the process until it is closed.
_BYTES_BEFORE_REOPENING = 16 << 20


def open_checkpoint(checkpoint: Checkpoint) -> Tensors | None:
    if isinstance(checkpoint, str | os.PathLike):
        return _Shards(_entry_file(Path(checkpoint).expanduser().absolute()))
    if checkpoint is None or (hasattr(checkpoint, "keys") and hasattr(checkpoint, "__getitem__")):
        return checkpoint
    raise TypeError(f"checkpoint must be a path or a mapping from name to tensor, not a {type(checkpoint).__name__}.")


def _entry_file(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"The checkpoint {path} does not exist.")
    if not path.is_dir():
        return path
    # If a folder holds both a single file and shards, the single file wins, as in transformers.
    for pattern in ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"The folder {path} holds both {found[0].name} and {found[1].name}, and no index says which to read. "
                "Pass one file, or add the shards' model.safetensors.index.json."
            )
    raise FileNotFoundError(f"The folder {path} holds no .safetensors file.")


def _read_index(path: Path) -> dict[str, Path]:
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"The shard index {path} is not valid JSON: {error}") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError(f"The shard index {path} has no 'weight_map' from tensor names to files.")
    for name, file in weight_map.items():
        if not isinstance(file, str) or not file:
            raise ValueError(f"The shard index {path} gives {file!r} as the file of {name!r}.")
    return {name: path.parent / file for name, file in weight_map.items()}


def _safe_open(path: Path) -> Any:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError("Reading a checkpoint file needs safetensors: pip install safetensors") from error
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


class _Shards(Tensors):
    """Tensors that are mapped from safetensors files, not copied. One file is open at a time."""

    def __init__(self, entry: Path) -> None:
        self._lock = threading.Lock()
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._open: tuple[Path, Any] | None = None
        self._mapped_bytes = 0
        self._entry = entry
        self._index = _read_index(entry) if entry.suffix == ".json" else None

    @property
    def _files(self) -> dict[str, Path]:
        if self._index is None:
            self._index = dict.fromkeys(_safe_open(self._entry).keys(), self._entry)
        return self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, name: str) -> torch.Tensor:
        path = self._files[name]
        with self._lock:
            self._require_unchanged(path)
            if self._open is None or self._open[0] != path or self._mapped_bytes >= _BYTES_BEFORE_REOPENING:
                self._open, self._mapped_bytes = (path, _safe_open(path)), 0
            file = self._open[1]
            try:
                tensor: torch.Tensor = file.get_tensor(name)
            except Exception as error:
                raise ValueError(f"{path} cannot give this tensor: {error}") from error
            self._mapped_bytes += tensor.nbytes
            return tensor

    def close(self) -> None:
        """Makes the next read map its file again, so that it does not see writes to tensors that were read earlier."""
        with self._lock:
            self._open = None

    def _require_unchanged(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist.")
        status = path.stat()
        stamp = (status.st_size, status.st_mtime_ns)
        if self._stamps.setdefault(path, stamp) != stamp:
            raise ValueError(f"{path} has changed since the model was offloaded. Restore it and offload it again.")


def read_tensor(checkpoint: Tensors, key: str, like: torch.Tensor, *, private: bool = False) -> torch.Tensor:
    """The CPU tensor under `key`, checked against `like` but not cast. If `private`, the caller may write to it."""
    try:
        tensor = checkpoint[key]
    except Exception as error:
        raise naming(key, error) from error
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"The checkpoint gives a {type(tensor).__name__} for {key!r}, not a tensor.")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"The checkpoint's {key!r} has no dense values: it is on meta or sparse.")
    if tensor.shape != like.shape:
        raise ValueError(
            f"The checkpoint's {key!r} has shape {tuple(tensor.shape)}, but the model needs {tuple(like.shape)}."
        )
    if tensor.dtype != like.dtype and not (tensor.is_floating_point() and like.is_floating_point()):
        raise ValueError(f"The checkpoint's {key!r} is {tensor.dtype}, but the model needs {like.dtype}.")
    if private and isinstance(checkpoint, _Shards):
        checkpoint.close()
        private = False
    return tensor.detach().to("cpu", copy=private)


def naming(key: str, error: Exception) -> Exception:
    """An error like `error` that says which tensor was wanted."""
    message = f"Cannot read {key!r} from the checkpoint: {error}"
    try:
        return type(error)(message)
    except Exception:
        return RuntimeError(message)
