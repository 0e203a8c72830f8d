"""Runs the loaders of transformers and diffusers so that they leave the weights in their files."""

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchferry._adapters import diffusers, transformers
from torchferry._adapters.torch.tensors import IS_PARAMETER
from torchferry._adapters.weight_loading import WeightLoad
from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.conversions import deferred_state, library_lock
from torchferry._offload.checkpoint.deferred import DeferredTensor
from torchferry._offload.checkpoint.formats import contents_of_file
from torchferry._offload.checkpoint.leftovers import refuse_dropped_scales
from torchferry._offload.checkpoint.stored import Stored
from torchferry._support.patches import Patches

_IF_QUANTIZED = "Its config.json needs a quantization_config of a method that the library supports."


class Loading:
    """One call of a `from_pretrained`, which may load several models, as a pipeline's does.

    A quantizer makes tensors of classes of its own, which no recipe describes. So a quantized model is loaded whole,
    into host memory.
    """

    def __init__(self, host_budget: int) -> None:
        self._host_left = host_budget
        self._contents_of = functools.cache(contents_of_file)  # a loader may ask for a file twice
        self._new_names: dict[nn.Module, set[str]] = {}
        self._loads_whole = False

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Inside the `with`, the libraries give this thread models whose loaded tensors are deferred."""
        note_new = self._new_names.setdefault  # a second load into a model is an adapter's
        with library_lock, Patches() as patches, torch.device("cpu"), torch.inference_mode(False):
            if importlib.util.find_spec(transformers.TRANSFORMERS.package) and transformers.converts_on_load():
                transformers.intercept_loading(patches, self, note_new)
            if diffusers.is_imported():
                diffusers.intercept_loading(patches, self)
            yield

    def new_parameters(self) -> Iterator[torch.Tensor]:
        """Those that the checkpoint lacks, and that the library has initialised."""
        for model, names in self._new_names.items():
            yield from (one for name, one in model.named_parameters() if name in names)

    def read_file(self, original: Callable[..., Any], file: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._loads_whole or isinstance(file, dict):
            return original(file, *args, **kwargs)
        return deferred_state(self._open([file]))

    def load(self, load: WeightLoad, /) -> Any:
        if load.run_on is None:
            return self._load_whole(load)
        contents = self._open(load.files)
        result = load.run_on(deferred_state(contents))
        if not load.dequantizes:
            _refuse_dropped_scales(load.model, contents)
        return result

    def _open(self, files: Any) -> Contents:
        whole = Contents()
        for file in files:
            whole.update(self._contents_of(Path(file).absolute()))
        return whole

    def _load_whole(self, load: WeightLoad) -> Any:
        if load.quantized_by is not None and load.files:
            size = sum(map(os.path.getsize, load.files))
            if size > self._host_left:
                raise ValueError(
                    f"The weights in {Path(load.files[0]).parent} are quantized by {load.quantized_by}, so they "
                    f"stream from host memory and not from disk. They take {size} bytes, and host_budget has "
                    f"{self._host_left}. Raise host_budget, or load a checkpoint that is not quantized."
                )
            self._host_left -= size
        self._loads_whole = True
        try:
            return load.run_whole()
        finally:
            self._loads_whole = False


def _refuse_dropped_scales(model: nn.Module, contents: Contents) -> None:
    tensors = chain(model.parameters(), model.buffers())
    recipes = [tensor.recipe for tensor in tensors if isinstance(tensor, DeferredTensor)]
    refuse_dropped_scales(recipes, contents.keys_outside(recipes), _IF_QUANTIZED)


def take_deferred(model: nn.Module) -> dict[str, Stored]:
    """Puts the deferred parameters on meta and returns their values. Any other deferred tensor is read now."""
    replaced: dict[int, tuple[torch.Tensor, torch.Tensor, Stored]] = {}
    matched = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        for attribute, tensor in (vars(module) | buffers | parameters).items():
            name = f"{prefix}.{attribute}" if prefix else attribute
            if isinstance(tensor, DeferredTensor):
                if id(tensor) not in replaced:
                    stored = Stored(name, tensor.recipe, tensor.dtype)
                    new = _meta_parameter(tensor) if attribute in parameters else stored.read()
                    replaced[id(tensor)] = replaced[id(new)] = (tensor, new, stored)
                setattr(module, attribute, replaced[id(tensor)][1])
            if attribute in parameters and id(tensor) in replaced:
                matched[name] = replaced[id(tensor)][2]
            elif attribute in parameters and tensor.is_meta:
                raise ValueError(f"The checkpoint has no tensor {name!r}, and the loader has not initialised it.")
    return matched


def _meta_parameter(deferred: DeferredTensor) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(deferred.shape, dtype=deferred.dtype, device="meta"), deferred.requires_grad)
    vars(parameter).update({name: value for name, value in vars(deferred).items() if name != IS_PARAMETER})
    return parameter
