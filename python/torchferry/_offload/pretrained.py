"""Loads a model of transformers or diffusers straight into an offloaded state."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torchferry._adapters import diffusers, transformers
from torchferry._offload.attach.steps import Options, attach, require_detached
from torchferry._offload.checkpoint import Stored
from torchferry._offload.checkpoint.deferring import Loading, take_deferred
from torchferry._offload.plan.blocks import BlockClasses, as_module
from torchferry._offload.plan.budgets import host_bytes
from torchferry._offload.plan.device_map import single_device_map
from torchferry._support.arguments import Device
from torchferry._support.library import package_of
from torchferry._support.sizes import Budget

_PLACING_ARGUMENTS = (
    *("device_map", "max_memory", "offload_folder"),
    *("tp_plan", "tp_size", "device_mesh", "distributed_config", "parallel_config"),
)


def from_pretrained(
    cls: Any,
    name_or_folder: str | os.PathLike[str],
    device: Device | Sequence[Device],
    *,
    budget: Budget = None,
    host_budget: Budget = None,
    blocks: BlockClasses = None,
    train: bool = False,
    **loader_arguments: Any,
) -> Any:
    """Return what `cls.from_pretrained` would, offloaded to `device`, without loading all of it into memory.

    The library's own loader finds the files, builds the model and decides what each weight is made of. The weights
    that fit in neither budget are read from the files in each forward, so those must not be overwritten.

    Args:
        cls: A model class or auto class of transformers or diffusers, or a diffusers pipeline class.
        name_or_folder: The name of a model on the Hugging Face Hub, or a folder that `save_pretrained` wrote. For a
            model of diffusers it may be a GGUF file.
        device: As for `offload`.
        budget: As for `offload`.
        host_budget: The most that weights may take in host memory. By default it is half of what is available.
        blocks: As for `offload`.
        train: As for `offload`. Every parameter is frozen, except those that the checkpoint lacks, such as a new head.
        **loader_arguments: For `cls.from_pretrained`, such as `dtype`, `variant`, `subfolder` or `revision`.

    Raises:
        ValueError: A file is damaged. The errors of the loader and of `offload` apply too.
        TypeError: `cls` has no `from_pretrained`, or an argument such as `device_map` would place the model.

    Examples:
        >>> import tempfile, transformers, torchferry as ferry
        >>> folder = tempfile.TemporaryDirectory()
        >>> transformers.GPT2Model(transformers.GPT2Config(n_embd=12, n_layer=2)).save_pretrained(folder.name)
        >>> ferry.from_pretrained(transformers.AutoModel, folder.name, "sim:0", budget="8MiB").device
        device(type='sim', index=0)
        >>> folder.cleanup()
    """
    _check_arguments(cls, name_or_folder, loader_arguments)
    device_map = single_device_map(device, has_host_budget=True)  # the arguments are checked before a long download
    on_host = host_bytes("50%" if host_budget is None else host_budget) or 0
    options = Options(device_map, budget, on_host, {}, blocks, train, keeps_stored_values=True)

    loading = Loading(on_host)
    with loading.deferring():
        if _is_gguf(name_or_folder):
            result = diffusers.load_gguf(cls, os.fspath(name_or_folder), loading, loader_arguments)
        else:
            result = cls.from_pretrained(name_or_folder, **loader_arguments)
    loaded = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    module = as_module(loaded)
    stored = take_deferred(module)
    parameters = set(module.parameters())
    # The loader itself may have frozen some, which `offload` would take as the user's wish to train the others.
    if train or not all(parameter.requires_grad for parameter in parameters):
        for parameter in parameters.difference(loading.new_parameters() if train else ()):
            parameter.requires_grad_(False)
    require_detached(module)
    with _progress(loaded, set(stored.values())):
        attach(module, replace(options, stored=stored))
    return result


def _check_arguments(cls: Any, name_or_folder: str | os.PathLike[str], loader_arguments: dict[str, Any]) -> None:
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        raise TypeError(f"cls must be a class of transformers or diffusers, such as AutoModel, but is {cls!r:.80}.")
    if package_of(cls) == transformers.TRANSFORMERS.package:
        transformers.TRANSFORMERS.require(transformers.LOADING)
    for name in _PLACING_ARGUMENTS:
        if loader_arguments.get(name) is not None:
            raise TypeError(f"from_pretrained places the model by device, budget and host_budget. Leave out {name}.")
    if _is_gguf(name_or_folder) and not hasattr(cls, "from_single_file"):
        raise ValueError(
            f"{name_or_folder} is a GGUF file. For transformers, pass its folder, and its name as gguf_file."
        )


def _is_gguf(name: str | os.PathLike[str]) -> bool:
    return str(name).lower().endswith(".gguf")


@contextlib.contextmanager
def _progress(loaded: Any, weights: Collection[Stored]) -> Iterator[None]:
    """Counts the weights that are read now, on a bar that obeys the library's setting. The rest stay on disk."""
    progress_bar = diffusers.progress_bar(loaded) or transformers.progress_bar()
    if progress_bar is None or not weights:
        yield
        return
    with progress_bar(desc="Loading weights", total=len(weights), leave=False) as bar:
        for weight in weights:
            weight.after_read = bar.update
        try:
            yield
        finally:
            for weight in weights:
                weight.after_read = None
