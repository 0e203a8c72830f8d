"""transformers: its tokenizers' output, its caches, what its models declare, and how it loads them."""

import copy
import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from torchferry._adapters.torch.modules import copy_to_meta
from torchferry._adapters.weight_loading import Interceptor, Span, State, WeightLoad, keep_on_cpu, method_of
from torchferry._C import Handling
from torchferry._support.arguments import key_tuple
from torchferry._support.library import Library, definer_of, derives_from, package_of
from torchferry._support.patches import Patches, on_this_thread
from torchferry._support.rules import CONTAINER, Opened, Rule

LOADING, _MODELS = "loading a model's weights", "offloading its models"
_DEQUANTIZING = "dequantizing a checkpoint while it streams"
_GGUF, _SAVING = "streaming a GGUF file", "saving weights that are on disk"
_SHARD_SIZE = "2GB"  # one shard is in memory at a time, and the library's default is 50 GB
_ROUTING = "sending only the experts that a token uses"
_EXPERTS_MODULE, EXPERT_COUNT = "transformers.integrations.moe", "num_experts"
# Any other kernel gets all experts, since it may repack them once and keep the result.
_ROUTING_KERNELS = ("eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")
_OTHER_MODALITIES = ("vision_tower", "vision_model", "visual", "audio_tower", "multi_modal_projector")
TRANSFORMERS = Library(
    "transformers",
    {
        LOADING: [
            "transformers.conversion_mapping:get_model_conversion_mapping",
            "transformers.core_model_loading:tqdm",
            "transformers.modeling_utils:LoadStateDictConfig.hf_quantizer",
            "transformers.modeling_utils:LoadStateDictConfig.device_map",
            "transformers.modeling_utils:PreTrainedModel._load_pretrained_model",
            "transformers.modeling_utils:load_state_dict",
            "transformers.utils.loading_report:LoadStateDictInfo.missing_and_mismatched",
        ],
        _MODELS: [
            "transformers.modeling_utils:PreTrainedModel._keys_to_ignore_on_load_missing",
            "transformers.modeling_utils:PreTrainedModel._keys_to_ignore_on_load_unexpected",
            "transformers.modeling_utils:PreTrainedModel._skip_keys_device_placement",
        ],
        _DEQUANTIZING: [],
        _GGUF: [f"transformers.integrations.gguf.reader:{name}" for name in ("_TORCH_DTYPE", "load_gguf_state_dict")],
        _SAVING: ["transformers.modeling_utils:load_offloaded_parameter"],
        _ROUTING: [
            f"{_EXPERTS_MODULE}:use_experts_implementation",
            "transformers.configuration_utils:PreTrainedConfig._experts_implementation",
        ],
    },
    oldest={LOADING: "5.3", _DEQUANTIZING: "5.4", _GGUF: "5.27", _SAVING: "5.27"},
)

# Batches


def _tokenizer_class(cls: type) -> type | None:
    """BatchEncoding or BatchFeature, if `cls` has its `to`, which works in place and one tensor at a time."""
    owner = definer_of(cls, "to")
    is_known = owner.__name__ in ("BatchEncoding", "BatchFeature") and package_of(owner) == TRANSFORMERS.package
    return owner if is_known else None


def is_tokenizer_output(cls: type) -> bool:
    return _tokenizer_class(cls) is not None


@functools.cache
def _enters_lists(cls: type) -> bool:
    """Only some versions of BatchFeature move the tensors in a list."""
    probe: Any = cls({"values": [torch.empty(0, device="cpu")]})
    return bool(probe.to("meta")["values"][0].is_meta)


def _is_ordinary(value: object) -> bool:
    return type(value) is torch.Tensor and "to" not in vars(value)


def ordinary_entries(obj: Any) -> dict[str, Any] | None:
    """The ordinary tensors, and lists of them, that the `to` of tokenizer output would move; else None."""
    if (owner := _tokenizer_class(type(obj))) is None or "to" in vars(obj):
        return None
    lists = (list, tuple) if owner.__name__ == "BatchFeature" and _enters_lists(owner) else ()
    return {
        key: value
        for key, value in obj.data.items()
        if _is_ordinary(value) or (type(value) in lists and all(map(_is_ordinary, value)))
    }


def _is_cache(cls: type) -> bool:
    return derives_from(cls, "transformers.cache_utils")


def _open_cache(cache: object, device: torch.device | None, snapshot: bool) -> Opened:
    """For a cache, or one of its layers."""
    kinds = (torch.Tensor, list, tuple, dict)  # the rest, such as a configuration, is shared with the copy
    children = {name: one for name, one in vars(cache).items() if isinstance(one, kinds) or _is_cache(type(one))}
    result, names = copy.copy(cache), list(children)
    vars(result).update(dict.fromkeys(names))  # a pending move must keep no source alive

    def build(moved: list[Any]) -> Any:
        vars(result).update(zip(names, moved, strict=True))
        keys = getattr(result, "keys", None)
        if isinstance(keys, torch.Tensor) and keys.is_cpu and "device" in vars(result):
            vars(result)["device"] = keys.device
        return result

    return Opened(children, build, is_stale=True)


def rule_for(cls: type, is_leaf: bool) -> Rule | None:
    if is_leaf and _is_cache(cls):  # it is updated in place, so a moved copy would miss the updates
        return Rule(Handling.OPAQUE, _open_cache)
    return CONTAINER if is_tokenizer_output(cls) else None


# What a model declares. Any module may use these names.


def is_model(module: object) -> bool:
    return derives_from(type(module), "transformers.modeling_utils", "PreTrainedModel")


def _declared(module: nn.Module, name: str) -> Any:
    if is_model(module):
        TRANSFORMERS.require(_MODELS)
    return vars(module).get(name, getattr(type(module), name, None))


def skip_keys(module: nn.Module) -> tuple[Hashable, ...]:
    return key_tuple(_declared(module, "_skip_keys_device_placement"))


def patterns_of_unused_keys(model: nn.Module) -> list[str]:
    return list(_declared(model, "_keys_to_ignore_on_load_unexpected") or ())


def patterns_of_missing_keys(model: nn.Module) -> list[str]:
    return list(_declared(model, "_keys_to_ignore_on_load_missing") or ())


def declared_ties(model: nn.Module) -> dict[str, str]:
    """From a name to the one that it is tied to. Building a model on meta can undo its ties, but not this list."""
    if is_model(model) and TRANSFORMERS.is_older_than("5.0"):
        return _tied_embeddings(model)
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def _tied_embeddings(model: Any) -> dict[str, str]:
    """transformers 4 has no list of ties. It ties the output embeddings to the input's if the configuration says so."""
    config = model.config.get_text_config(decoder=True) if hasattr(model.config, "get_text_config") else model.config
    if not config.tie_word_embeddings or (output := model.get_output_embeddings()) is None:
        return {}
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return {names[output]: names[model.get_input_embeddings()]}


def base_model_prefix(model: nn.Module) -> str | None:
    return getattr(model, "base_model_prefix", None)


def parts_that_run_once(module: Any) -> list[nn.Module]:
    """The children of a model that run once for all the tokens that it generates."""
    if not is_model(module):
        return []
    names = [*_OTHER_MODALITIES, *(["encoder"] if module.config.is_encoder_decoder else [])]
    return [child for name, child in module.named_children() if name in names]


# Experts


def count_of_experts(module: nn.Module) -> int | None:
    """How many the module has, if it has the library's experts interface. Each of its weights has a row per expert."""
    forward = type(module).forward
    if "forward" in vars(module) or getattr(forward, "__globals__", {}).get("__name__") != _EXPERTS_MODULE:
        return None
    TRANSFORMERS.require(_ROUTING)
    count = getattr(module, EXPERT_COUNT, None)
    weights = [one for one in module.parameters(recurse=False) if one.dim() > 1]
    return count if isinstance(count, int) and weights and all(len(one) == count for one in weights) else None


def routing_of(module: Any, args: Any, kwargs: Any) -> list[torch.Tensor] | None:
    """A call's hidden states, chosen experts and their weights, if its kernel reads no other expert."""
    if (module.config._experts_implementation or "eager") not in _ROUTING_KERNELS:
        return None
    if kwargs:
        names = list(inspect.signature(type(module).forward).parameters)[1 + len(args) :]
        if set(kwargs) != set(names[: len(kwargs)]):
            return None
        args = (*args, *(kwargs[name] for name in names[: len(kwargs)]))
    return list(args) if len(args) == 3 and all(isinstance(one, torch.Tensor) for one in args) else None


# Loading


def converts_on_load() -> bool:
    """Whether the installed release has the loader that is used here."""
    return not TRANSFORMERS.is_older_than(TRANSFORMERS.oldest[LOADING])


def can_save_shard_by_shard() -> bool:
    """Earlier releases undo their conversions on the whole state dict, before they fetch any tensor."""
    return not TRANSFORMERS.is_older_than(TRANSFORMERS.oldest[_SAVING])


def progress_bar() -> Any:
    """The `tqdm` that obeys the library's setting, or None."""
    return getattr(sys.modules.get("transformers.utils.logging"), "tqdm", None)


def _hide_progress(patches: Patches) -> None:
    """The loader's bar would count tensors that are not being read."""
    module = importlib.import_module("transformers.core_model_loading")
    patches.wrap(module, "tqdm", on_this_thread(lambda _, steps, **__: steps))


def _gguf_spans(quantizer: Any) -> list[Span] | None:
    """The tensors of a GGUF file, if the library reads that architecture tensor by tensor."""
    if (header := getattr(quantizer, "header", None)) is None or method_of(quantizer) != "gguf":
        return None
    TRANSFORMERS.require(_GGUF)
    reader = importlib.import_module("transformers.integrations.gguf.reader")
    lazy = reader.load_gguf_state_dict(header)
    dtypes = {info.name: reader._TORCH_DTYPE.get(info.ggml_type, torch.uint8) for info in header.tensors}
    return [
        Span(one.name, header.data_start + one.offset, lazy[one.name].shape, dtypes[one.name]) for one in header.tensors
    ]


def save_shard_by_shard(model: Any, fetch: Callable[[str], torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `save_pretrained`, which gets `fetch(name)` for each tensor on meta when it writes that tensor's shard."""
    TRANSFORMERS.require(_SAVING)
    library = importlib.import_module("transformers.modeling_utils")
    with Patches() as patches, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        patches.wrap(library, "load_offloaded_parameter", on_this_thread(lambda _, __, name: fetch(name)))
        patches.set(model, "hf_device_map", {"": "disk"})
        arguments = inspect.signature(type(model).save_pretrained).bind(model, *args, **kwargs)
        arguments.arguments.setdefault("max_shard_size", _SHARD_SIZE)
        return type(model).save_pretrained(*arguments.args, **arguments.kwargs)


def intercept_loading(patches: Patches, interceptor: Interceptor, note_new: Callable[[Any, set[str]], object]) -> None:
    """For this thread. `note_new` gets each model, and the names that the library has to initialise."""

    def load(original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any) -> Any:
        state, files, settings = state_dict, checkpoint_files, load_config  # an adapter's loader passes them by name

        def run_on(tensors: State) -> Any:
            with Patches() as quiet:
                _hide_progress(quiet)
                return original(model, tensors, files, settings, **kwargs)

        quantizer = settings.hf_quantizer
        dequantizes = quantizer is not None and getattr(quantizer.quantization_config, "dequantize", False)
        if dequantizes:
            TRANSFORMERS.require(_DEQUANTIZING)
        spans = _gguf_spans(quantizer)
        # Before 5.4, the loader of a quantized checkpoint takes only safetensors' own objects.
        is_readable = quantizer is None or (quantizer.pre_quantized and not TRANSFORMERS.is_older_than("5.4"))
        can_defer = (state is None or spans is not None) and is_readable
        keep_on_cpu(settings.device_map)
        run_whole = functools.partial(original, model, state, files, settings, **kwargs)
        result = interceptor.load(
            WeightLoad(model, files, run_whole, run_on if can_defer else None, dequantizes, method_of(quantizer), spans)
        )
        note_new(model, result[0].missing_and_mismatched())
        return result

    TRANSFORMERS.require(LOADING)
    library = importlib.import_module("transformers.modeling_utils")
    patches.wrap(library, "load_state_dict", on_this_thread(interceptor.read_file))
    patches.wrap(library.PreTrainedModel, "_load_pretrained_model", on_this_thread(load))


def convert(model: nn.Module, state: State) -> tuple[dict[str, Any], dict[str, str]]:
    """Renames, fuses and splits a checkpoint's tensors as the library's loader does, on a copy of `model` on meta.

    Returns that copy's tensors by name, and for those that could not be made, the reasons.
    """
    TRANSFORMERS.require(LOADING)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig, PreTrainedModel

    skeleton = copy_to_meta(model)
    settings = LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(skeleton))
    with Patches() as quiet:
        _hide_progress(quiet)
        report, _ = PreTrainedModel._load_pretrained_model(skeleton, state, None, settings)
    failures = {
        name: f"it has shape {tuple(has)}, but the model needs {tuple(needs)}."
        for name, has, needs in report.mismatched_keys
    }
    failures |= {name: error.strip().splitlines()[-2] for name, error in report.conversion_errors.items()}
    return skeleton.state_dict(keep_vars=True), failures
