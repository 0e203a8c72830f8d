"""Opens a checkpoint by its path: one file, the index of several shards, or a folder as Hugging Face saves it."""

import json
from functools import partial
from pathlib import Path
from typing import NoReturn

from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.formats import contents_of_file

# In the order in which the libraries prefer them. A variant, such as model.fp16.safetensors, comes last.
_ENTRY_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "*.bin.index.json",
    "diffusion_pytorch_model.bin",
    "*.safetensors.*index*.json",
    "*.safetensors",
    "*.bin.*index*.json",
    "*model*.bin",
)


def contents_of_path(path: Path) -> Contents:
    entry = _entry_file(path)
    contents = _contents_of_index(entry) if entry.suffix == ".json" else contents_of_file(entry)
    contents.folder_has_config = (entry.parent / "config.json").exists()
    return contents


def _entry_file(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"The checkpoint {path} does not exist.")
    if not path.is_dir():
        return path
    for pattern in _ENTRY_PATTERNS:
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"The folder {path} holds both {found[0].name} and {found[1].name}, and no index says which to read. "
                "Pass one file, or add the shards' model.safetensors.index.json."
            )
    raise FileNotFoundError(f"The folder {path} holds no .safetensors file, and no .bin file of a model.")


def _read_index(path: Path) -> dict[str, Path]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The shard index {path} is not valid JSON: {error}") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError(f"The shard index {path} has no 'weight_map' from tensor names to files.")
    for key, file in weight_map.items():
        if not isinstance(file, str) or not file or "\0" in file:
            raise ValueError(f"The shard index {path} gives {file!r} as the file of {key!r}.")
    return {key: path.parent / file for key, file in weight_map.items()}


def _raise(error: Exception) -> NoReturn:
    raise error


def _contents_of_index(path: Path) -> Contents:
    """A shard that is missing or damaged is an error only if the model needs one of its tensors."""
    files, whole = _read_index(path), Contents()
    shards: dict[Path, Contents | Exception] = {}
    for file in dict.fromkeys(files.values()):
        try:
            shards[file] = opened = contents_of_file(file)
            whole.update(opened)  # even what the index leaves out, so that it is not ignored in silence
        except (OSError, ValueError) as error:
            shards[file] = error.with_traceback(None)  # whose frames lead to the model
    for key, file in files.items():
        if isinstance(shard := shards[file], Exception):
            whole.makers[key] = partial(_raise, shard)
        elif key in shard.makers:
            whole.makers[key] = shard.makers[key]
        else:
            whole.makers[key] = partial(_raise, ValueError(f"{file} lacks it, though the index puts it there."))
    return whole
