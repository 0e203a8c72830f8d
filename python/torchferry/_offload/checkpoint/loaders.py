"""Runs the loaders of transformers and diffusers so that they leave the weights in their files."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchferry._adapters import torch_ as private
from torchferry._offload.checkpoint import conversions
from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.deferred import DeferredTensor
from torchferry._offload.checkpoint.formats import contents_of_file
from torchferry._offload.checkpoint.leftovers import refuse_dropped_scales
from torchferry._offload.checkpoint.stored import Stored
from torchferry._support.patches import patched

_IF_QUANTIZED = "Its config.json needs a quantization_config of a method that the library supports."


class Loading:
    """One call of a `from_pretrained`, which may load several models, as a pipeline's does.

    A quantizer makes tensors of classes of its own, which no recipe describes. So a quantized model is loaded whole,
    into host memory.
    """

    def __init__(self, host_budget: int) -> None:
        self._host_left = host_budget
        self._contents_of = functools.cache(contents_of_file)  # a loader may ask for a file twice
        self._reports: dict[nn.Module, Any] = {}  # transformers' report on each model
        self._loads_whole = False

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Inside the `with`, this thread's loaders give models whose loaded tensors are deferred."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.device("cpu"))
            stack.enter_context(torch.inference_mode(False))
            if importlib.util.find_spec("transformers"):
                library = importlib.import_module("transformers.modeling_utils")
                if conversions.converts_on_load(library):
                    stack.enter_context(patched(library, "load_state_dict", self._load_file))
                    stack.enter_context(patched(library.PreTrainedModel, "_load_pretrained_model", self._transformers))
            if "diffusers" in sys.modules:
                library = importlib.import_module("diffusers.models.modeling_utils")
                for owner in (library, importlib.import_module("diffusers.models.model_loading_utils")):
                    stack.enter_context(patched(owner, "load_state_dict", self._load_file))
                stack.enter_context(patched(library.ModelMixin, "_load_pretrained_model", self._diffusers))
            yield

    def new_parameters(self) -> Iterator[torch.Tensor]:
        """Those that the checkpoint lacks, and that the library has initialised."""
        for model, report in self._reports.items():
            names = report.missing_and_mismatched()
            yield from (one for name, one in model.named_parameters() if name in names)

    def _open(self, files: Any) -> Contents:
        whole = Contents()
        for file in files:
            whole.update(self._contents_of(Path(file).absolute()))
        return whole

    def _load_file(self, original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        if self._loads_whole or isinstance(file, dict):
            return original(file, *args, **kwargs)
        return conversions.deferred_state(self._open([file]))

    def _transformers(
        self, original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any
    ) -> Any:
        quantizer = load_config.hf_quantizer
        dequantizes = quantizer is not None and getattr(quantizer.quantization_config, "dequantize", False)
        _keep_on_cpu(load_config.device_map)
        if state_dict is not None or (quantizer is not None and not dequantizes):
            with self._loading_whole(quantizer, checkpoint_files):
                result = original(model, state_dict, checkpoint_files, load_config, **kwargs)
        else:
            contents = self._open(checkpoint_files)
            with conversions.without_progress_bar():
                result = original(model, conversions.deferred_state(contents), checkpoint_files, load_config, **kwargs)
            if quantizer is None:
                _refuse_dropped_scales(model, contents)
        self._reports.setdefault(model, result[0])  # a later call loads an adapter
        return result

    def _diffusers(
        self, original: Any, cls: type, model: Any, state: Any, files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _keep_on_cpu(kwargs.get("device_map"))
        if (quantizer := kwargs.get("hf_quantizer")) is not None:
            with self._loading_whole(quantizer, files):
                return original(cls, model, None, files, *args, **kwargs)
        result = original(cls, model, state, files, *args, **kwargs | {"is_parallel_loading_enabled": False})
        _refuse_dropped_scales(model, self._open(files))
        return result

    @contextlib.contextmanager
    def _loading_whole(self, quantizer: Any, files: Any) -> Iterator[None]:
        if quantizer is not None and quantizer.pre_quantized and files:
            size = sum(map(os.path.getsize, files))
            if size > self._host_left:
                method = quantizer.quantization_config.quant_method
                raise ValueError(
                    f"The weights in {Path(files[0]).parent} are quantized by {getattr(method, 'value', method)}, so "
                    f"they stream from host memory and not from disk. They take {size} bytes, and host_budget has "
                    f"{self._host_left}. Raise host_budget, or load a checkpoint that is not quantized."
                )
            self._host_left -= size
        self._loads_whole = True
        try:
            yield
        finally:
            self._loads_whole = False


def _keep_on_cpu(device_map: dict[str, Any] | None) -> None:
    """A quantizer may have chosen the GPU by itself. The loader goes on to use this very dict."""
    if device_map:
        device_map.update(dict.fromkeys(device_map, "cpu"))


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
    vars(parameter).update({name: value for name, value in vars(deferred).items() if name != private.IS_PARAMETER})
    return parameter
