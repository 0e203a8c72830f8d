"""diffusers: what its models declare, and how it loads them."""

import importlib
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from torchferry._adapters.weight_loading import Interceptor, Span, WeightLoad, keep_on_cpu, method_of
from torchferry._support.arguments import key_tuple
from torchferry._support.library import Library, derives_from
from torchferry._support.patches import Patches, on_this_thread

_LOADING, _MODELS, _SKIP_KEYS = "loading a model's weights", "offloading its models", "its models' keys to skip"
_GGUF = "loading a GGUF file"
DIFFUSERS = Library(
    "diffusers",
    {
        _LOADING: [
            "diffusers.models.model_loading_utils:load_state_dict",
            "diffusers.models.modeling_utils:ModelMixin._load_pretrained_model",
            "diffusers.models.modeling_utils:load_state_dict",
        ],
        _MODELS: ["diffusers.models.modeling_utils:ModelMixin._fix_state_dict_keys_on_load"],
        _GGUF: [
            "diffusers.models.model_loading_utils:load_gguf_checkpoint",
            "diffusers.quantizers.gguf.utils:GGUFParameter",
            "diffusers.quantizers.gguf.utils:SUPPORTED_GGUF_QUANT_TYPES",
        ],
        _SKIP_KEYS: ["diffusers.models.modeling_utils:ModelMixin._skip_keys"],
    },
    oldest={_LOADING: "0.35", _GGUF: "0.37"},
)


def is_imported() -> bool:
    return sys.modules.get(DIFFUSERS.package) is not None


def _is_model(module: nn.Module) -> bool:
    if is_model := derives_from(type(module), DIFFUSERS.package, "ModelMixin"):
        DIFFUSERS.require(_MODELS)
    return is_model


def skip_keys(module: nn.Module) -> tuple[Hashable, ...]:
    """Any module may use this name."""
    if _is_model(module) and not DIFFUSERS.is_older_than("0.36"):  # Earlier releases have no such keys.
        DIFFUSERS.require(_SKIP_KEYS)
    return key_tuple(vars(module).get("_skip_keys", getattr(type(module), "_skip_keys", None)))


def runs_once(component: str) -> bool:
    """Whether a pipeline's model of this name runs once per image, and not at each step."""
    return any(word in component for word in ("encoder", "vae", "movq", "vqgan", "vocoder", "safety_checker"))


def rename_older_keys(model: Any, by_key: dict[str, Any]) -> None:
    """Attention layers used to have other names."""
    if _is_model(model):
        model._fix_state_dict_keys_on_load(by_key)


def progress_bar(loaded: object) -> Any:
    """The `tqdm` that obeys the library's setting, if `loaded` is one of its models or pipelines. Otherwise None."""
    is_own = derives_from(type(loaded), DIFFUSERS.package)
    return importlib.import_module("diffusers.utils.logging").tqdm if is_own else None


def intercept_loading(patches: Patches, interceptor: Interceptor) -> None:
    """For this thread."""

    def load(original: Any, cls: type, model: Any, state: Any, files: Any, *args: Any, **kwargs: Any) -> Any:
        def run_whole() -> Any:
            return original(cls, model, None, files, *args, **kwargs)

        def run_on(_: object) -> Any:  # the library gets the same tensors from `read_file`, if it stays on this thread
            return original(cls, model, state, files, *args, **kwargs | {"is_parallel_loading_enabled": False})

        keep_on_cpu(kwargs.get("device_map"))
        quantizer = kwargs.get("hf_quantizer")
        can_defer = quantizer is None or quantizer.pre_quantized
        return interceptor.load(
            WeightLoad(model, files, run_whole, run_on if can_defer else None, False, method_of(quantizer))
        )

    DIFFUSERS.require(_LOADING)
    library = importlib.import_module("diffusers.models.modeling_utils")
    for owner in (library, importlib.import_module("diffusers.models.model_loading_utils")):
        patches.wrap(owner, "load_state_dict", on_this_thread(interceptor.read_file))
    patches.wrap(library.ModelMixin, "_load_pretrained_model", on_this_thread(load))


def load_gguf(cls: Any, file: str, interceptor: Interceptor, arguments: dict[str, Any]) -> Any:
    """`cls.from_single_file`, which keeps the weights quantized."""
    DIFFUSERS.require(_GGUF)
    gguf, library = importlib.import_module("gguf"), importlib.import_module("diffusers.quantizers.gguf.utils")
    owner = importlib.import_module("diffusers.models.model_loading_utils")

    def read(original: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        tensors = gguf.GGUFReader(path).tensors
        dtypes = {gguf.GGMLQuantizationType.F32: torch.float32, gguf.GGMLQuantizationType.F16: torch.float16}
        packed = {one.name: one.tensor_type for one in tensors if one.tensor_type not in dtypes}
        spans = [
            Span(one.name, one.data_offset, one.data.shape, dtypes.get(one.tensor_type, torch.uint8)) for one in tensors
        ]
        is_supported = all(kind in library.SUPPORTED_GGUF_QUANT_TYPES for kind in packed.values())
        if not is_supported or (state := interceptor.defer_spans(path, spans)) is None:
            return original(path, *args, **kwargs)
        # Later releases return a dict with the file's metadata, and can leave its tensors out.
        has_metadata = hasattr(owner, "_TorchStateDict")
        result = original(path, return_tensors=False) if has_metadata else {}
        result.update(state | {key: library.GGUFParameter(state[key], quant_type=kind) for key, kind in packed.items()})
        return result

    dtype = arguments.get("torch_dtype") or arguments.get("dtype") or torch.float32
    settings = importlib.import_module(DIFFUSERS.package).GGUFQuantizationConfig(compute_dtype=dtype)
    with Patches() as patches:
        patches.wrap(owner, "load_gguf_checkpoint", on_this_thread(read))
        return cls.from_single_file(file, **{"quantization_config": settings} | arguments)
