"""Runs the loaders of transformers and diffusers so that they leave the weights in their files."""

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters import diffusers, transformers
from torchferry._adapters.torch.modules import buffer_table, is_persistent, parameter_table
from torchferry._adapters.torch.tensors import IS_PARAMETER, MAKE_SUBCLASS, make_subclass
from torchferry._adapters.weight_loading import Span, State, WeightLoad
from torchferry._offload.checkpoint.contents import Contents
from torchferry._offload.checkpoint.deferred import DeferredTensor, defer, make_subclass_or_defer
from torchferry._offload.checkpoint.formats import contents_of_file
from torchferry._offload.checkpoint.leftovers import refuse_dropped_scales
from torchferry._offload.checkpoint.readings import library_lock
from torchferry._offload.checkpoint.recipe import in_file
from torchferry._offload.checkpoint.stored import Stored
from torchferry._offload.weights import parts
from torchferry._support.patches import Patches

_IF_QUANTIZED = "Its config.json needs a quantization_config of a method that the library supports."
_LARGE_BUFFER_BYTES = 64 << 10


class Loading:
    """One call of a `from_pretrained`, which may load several models, as a pipeline's does.

    A quantizer may repack its weights with kernels of its own, which no recipe describes. So a quantized model is
    deferred only if the host budget cannot hold it.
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
            patches.set(torch.Tensor, MAKE_SUBCLASS, staticmethod(make_subclass_or_defer))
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
        return self._open([file]).deferred()

    def defer_spans(self, file: Any, spans: Sequence[Span], /) -> State | None:
        """None if the host budget holds the file, and is then charged for it."""
        return None if self._fits([file]) else _deferred_spans(file, spans)

    def load(self, load: WeightLoad, /) -> Any:
        stays_quantized = load.quantized_by is not None and not load.dequantizes
        if load.run_on is None or ((stays_quantized or load.spans is not None) and self._fits(load.files)):
            return self._load_whole(load)
        if load.spans is not None:
            return load.run_on(_deferred_spans(load.files[0], load.spans))
        contents = self._open(load.files)
        result = load.run_on(contents.deferred())
        if load.quantized_by is None:
            _refuse_dropped_scales(load.model, contents)
        return result

    def _fits(self, files: Any) -> bool:
        size = sum(map(os.path.getsize, files))
        if fits := size <= self._host_left:
            self._host_left -= size
        return fits

    def _open(self, files: Any) -> Contents:
        whole = Contents()
        for file in files:
            whole.update(self._contents_of(Path(file).absolute()))
        return whole

    def _load_whole(self, load: WeightLoad) -> Any:
        self._loads_whole = True
        try:
            return load.run_whole()
        finally:
            self._loads_whole = False


def _deferred_spans(path: Any, spans: Sequence[Span]) -> State:
    file = _C.CheckpointFile(os.fsencode(path))
    likes = (torch.empty(tuple(span.shape), dtype=span.dtype, device="meta") for span in spans)
    pairs = zip(spans, likes, strict=True)
    return {span.key: defer(in_file(span.key, like, file.range(span.offset, like.nbytes))) for span, like in pairs}


def _refuse_dropped_scales(model: nn.Module, contents: Contents) -> None:
    tensors = chain(model.parameters(), model.buffers())
    recipes = [tensor.recipe for tensor in tensors if isinstance(tensor, DeferredTensor)]
    refuse_dropped_scales(recipes, contents.keys_outside(recipes), _IF_QUANTIZED)


def take_deferred(model: nn.Module) -> dict[int, Stored]:
    """Puts the deferred weights and their parts on meta, and returns their values by id. Others are read now."""
    stored: dict[int, Stored] = {}
    replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def replace(name: str, tensor: Any, cls: type[torch.Tensor] | None) -> Any:
        """`cls` is None for a tensor that is to be read."""
        if not isinstance(tensor, DeferredTensor):
            return tensor
        if id(tensor) not in replaced:
            values = Stored(name, tensor.recipe, tensor.dtype)
            data = values.read() if cls is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            new = make_subclass(tensor._ferry_class or cls or torch.Tensor, data, tensor.requires_grad)
            vars(new).update({key: value for key, value in vars(tensor).items() if key != IS_PARAMETER})
            replaced[id(tensor)] = tensor, new
            if cls is not None:
                stored[id(new)] = values
        return replaced[id(tensor)][1]

    for prefix, module in model.named_modules():
        parameters, buffers = parameter_table(module), buffer_table(module)
        for table in (parameters, buffers, vars(module)):
            for attribute, tensor in [item for item in table.items() if isinstance(item[1], torch.Tensor)]:
                name = f"{prefix}.{attribute}" if prefix else attribute
                if table is parameters and tensor.is_meta:
                    raise ValueError(f"The checkpoint has no tensor {name!r}, and the loader has not initialised it.")
                # Some quantizers keep their weights in buffers.
                is_weight = (
                    table is buffers and is_persistent(module, attribute) and tensor.nbytes >= _LARGE_BUFFER_BYTES
                )
                new = replace(
                    name, tensor, nn.Parameter if table is parameters else torch.Tensor if is_weight else None
                )
                if new is not tensor:
                    setattr(module, attribute, new)
                for owner, part in list(parts.inner_parts(new)):
                    cls = None if table is vars(module) else torch.Tensor
                    vars(owner)[part] = replace(f"{name}.{part}", vars(owner)[part], cls)
    return stored
