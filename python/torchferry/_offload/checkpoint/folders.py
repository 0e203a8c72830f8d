"""Opens a checkpoint by its path: one file, the index of several shards, or a folder as Hugging Face saves it."""

import json
import os
import re
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from torchferry import _C
from torchferry._adapters.cpython import warn_caller
from torchferry._offload.checkpoint.contents import Contents, raise_again
from torchferry._offload.checkpoint.formats import LARGEST_LISTING, bytes_at, contents_of_file

# In the order in which the libraries prefer them. A variant, such as model.fp16.safetensors, comes after those.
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
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
)
_LIBRARY_NAME = re.compile(r"(model|pytorch_model|diffusion_pytorch_model)([.-].*)")
# What trainers save beside a model.
_NOT_THE_MODEL = re.compile(r"\.|(training_args|optimizer|scheduler|scaler|rng_state|random_states|tokenizer|sampler)")


def contents_of_path(path: Path) -> Contents:
    entry = _entry_file(path)
    shards = _read_index(entry) if entry.suffix.lower() == ".json" else None
    has_config = (entry.parent / "config.json").exists()
    if path.is_dir():
        _refuse_rivals(entry, set((shards or {}).values()), has_config)
    contents = contents_of_file(entry) if shards is None else _contents_of_index(shards)
    contents.folder_has_config = has_config
    return contents


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not _NOT_THE_MODEL.match(file.name.lower()))


def _entry_file(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"The checkpoint {path} does not exist.")
    if not path.is_dir():
        return path
    files = _files_in(path)
    for pattern in _ENTRY_PATTERNS:
        found = [file for file in files if fnmatchcase(file.name.lower(), pattern)]
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"The folder {path} holds both {found[0].name} and {found[1].name}, and no index says which to read. "
                "Pass one file, or add the shards' model.safetensors.index.json."
            )
    if any(file.suffix == ".distcp" for file in files):
        raise ValueError(
            f"The folder {path} is from torch.distributed.checkpoint. Make one file of it with that package's "
            "format_utils.dcp_to_torch_save."
        )
    raise FileNotFoundError(f"The folder {path} holds no .safetensors file, and no file of a model from torch.save.")


def _refuse_rivals(entry: Path, shards: set[Path], has_config: bool) -> None:
    """Files that the libraries would name are forms of one model. Any other may be the one that the user means."""
    is_named_by_library = _LIBRARY_NAME.fullmatch(entry.name.lower()) is not None
    if has_config and is_named_by_library and ".safetensors" in entry.name.lower():
        return  # as on the Hub, where other programs' copies of the weights lie beside them
    kinds = (".safetensors", ".bin") if is_named_by_library else (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
    for file in _files_in(entry.parent):
        name = file.name.lower()
        is_related = name.startswith("adapter_") or (is_named_by_library and _LIBRARY_NAME.fullmatch(name))
        if name.endswith(kinds) and file != entry and file not in shards and not is_related:
            raise ValueError(f"The folder {entry.parent} holds both {entry.name} and {file.name}. Pass one of them.")


def _read_index(path: Path) -> dict[str, Path]:
    file = _C.CheckpointFile(os.fsencode(path))
    if file.size > LARGEST_LISTING:
        raise ValueError(f"The shard index {path} exceeds {LARGEST_LISTING:,} bytes.")
    try:
        index = json.loads(bytes_at(file, 0, file.size))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The shard index {path} is not valid JSON: {error}") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError(f"The shard index {path} has no 'weight_map' from tensor names to files.")
    for key, name in weight_map.items():
        if not isinstance(name, str) or not name or "\0" in name:
            raise ValueError(f"The shard index {path} gives {name!r:.200} as the file of {key!r:.200}.")
    files = {name: path.parent / name for name in set(weight_map.values())}
    return {key: files[name] for key, name in weight_map.items()}


def _contents_of_index(files: dict[str, Path]) -> Contents:
    """A shard that is missing or damaged is an error only if the model needs one of its tensors."""
    whole = Contents()
    shards: dict[Path, Contents | Exception] = {}
    repeated: list[str] = []
    for file in dict.fromkeys(files.values()):
        try:
            shards[file] = opened = contents_of_file(file)
            repeated += (key for key in opened.makers if key in whole.makers)
            whole.update(opened)  # even what the index leaves out, so that it is not ignored in silence
        except (OSError, ValueError) as error:
            shards[file] = error.with_traceback(None)  # whose frames lead to the model
    if repeated:
        warn_caller(f"Several shards have {repeated[0]!r:.200}. It is read from the one that the index names.")
    for key, file in files.items():
        if isinstance(shard := shards[file], Exception):
            whole.makers[key] = partial(raise_again, shard)
        elif key in shard.makers:
            whole.makers[key] = shard.makers[key]
        elif key not in shard.objects:
            whole.makers[key] = partial(raise_again, ValueError(f"{file} lacks it, though the index puts it there."))
    return whole
