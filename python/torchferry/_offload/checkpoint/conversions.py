"""Has transformers rename, fuse and split a checkpoint's tensors as its loader does, on a stand-in for the model."""

import contextlib
import importlib
import sys
from typing import Any

import torch
from torch import nn

from torchferry._adapters import torch_ as private
from torchferry._offload.checkpoint.contents import Contents, NotATensorError
from torchferry._offload.checkpoint.deferred import DeferredTensor, defer
from torchferry._offload.checkpoint.recipe import Recipe
from torchferry._support.patches import patched


def converts_on_load(modeling_utils: Any) -> bool:
    """Whether this module of transformers is of a release with the loader that is used here, which came in 5.1."""
    return hasattr(modeling_utils, "LoadStateDictConfig")


def is_converted_on_load(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and converts_on_load(library) and isinstance(model, library.PreTrainedModel)


def deferred_state(contents: Contents, skip_unreadable: bool = False) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    for key in contents.makers:
        with contextlib.suppress(NotATensorError, *((OSError, ValueError) if skip_unreadable else ())):
            state[key] = defer(contents.recipe(key))
    return state


def without_progress_bar() -> contextlib.AbstractContextManager[None]:
    """The loader's bar would count tensors that are not being read."""
    return patched(importlib.import_module("transformers.core_model_loading"), "tqdm", lambda _, steps, **__: steps)


def convert(model: Any, contents: Contents, skip_unreadable: bool) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Returns the recipes by the model's names, and for the tensors that could not be made, the reasons."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig, PreTrainedModel

    stand_in, state = private.copy_to_meta(model), deferred_state(contents, skip_unreadable)
    settings = LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(stand_in))
    with without_progress_bar():
        report, _ = PreTrainedModel._load_pretrained_model(stand_in, state, None, settings)
    loaded = stand_in.state_dict(keep_vars=True)
    failures = {
        name: f"it has shape {tuple(has)}, but the model needs {tuple(needs)}."
        for name, has, needs in report.mismatched_keys
    }
    failures |= {name: error.strip().splitlines()[-2] for name, error in report.conversion_errors.items()}
    return {name: tensor.recipe for name, tensor in loaded.items() if isinstance(tensor, DeferredTensor)}, failures
