"""Saves a tiny model of each architecture in transformers, loads it from disk, and compares it with the library's.

Run `python tools/sweep_architectures.py [MODEL_TYPE ...]`. Both `ferry.from_pretrained` and `offload(checkpoint=...)`
must give the library's tensors, bit for bit, and its outputs. An architecture is skipped if the library itself cannot
build, save and load it at these sizes. It is compared by its tensors alone if the library cannot run it on plain input.
"""

import argparse
import collections
import inspect
import sys
import tempfile
import warnings
from itertools import chain
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.models.auto import modeling_auto

import torchferry as ferry

DEVICE = "sim:0"
MOST_PARAMETERS = 10_000_000
KINDS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_CLASSIFICATION", "CTC")
SIZES = {
    32: "hidden_size d_model n_embd n_embed embed_dim embedding_size dim projection_dim out_hidden_size image_size",
    48: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim",
    8: "patch_size qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok",
    1: "first_k_dense_replace n_group topk_group pad_token_id bos_token_id eos_token_id decoder_start_token_id",
    128: "vocab_size",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}


def tiny_settings(config: Any) -> dict[str, Any]:
    accepted = inspect.signature(type(config)).parameters
    settings: dict[str, Any] = {
        name: size for name, size in TINY.items() if name in accepted and isinstance(getattr(config, name, ""), int)
    }
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PretrainedConfig):
            settings[name] = {"model_type": inner.model_type, **tiny_settings(inner)}
    return settings


def architectures() -> dict[str, str]:
    """The name of one model class for each model type."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in KINDS]
    return {kind: name if isinstance(name, str) else name[0] for kind, name in collections.ChainMap(*tables).items()}


def save_tiny(cls: Any, folder: str) -> None:
    config = cls.config_class(**tiny_settings(cls.config_class()))
    with torch.device("meta"):
        if cls(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is too large")
    model = cls(config)
    for parameter in model.parameters():  # or two biases could be mixed up and still be equal
        if parameter.is_floating_point():
            parameter.add_(torch.rand_like(parameter) / 100)
    model.save_pretrained(folder, max_shard_size="100KB")


def outputs(model: Any) -> Any:
    torch.manual_seed(0)
    shapes = {"pixel_values": (1, 3, 32, 32), "input_values": (1, 2000)}
    if model.main_input_name in shapes:
        return model(torch.rand(shapes[model.main_input_name]))[0].cpu()
    tokens = torch.arange(3, 11).view(1, 8)
    return model(input_ids=tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))[
        0
    ].cpu()


def ties(model: torch.nn.Module) -> set[str]:
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()


def assert_same(model: Any, reference: Any, expected: torch.Tensor | None) -> None:
    tensors = [dict(chain(one.named_buffers(), one.state_dict().items())) for one in (model, reference)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0, check_device=False, equal_nan=True)
    if expected is not None:
        torch.testing.assert_close(outputs(model), expected, rtol=1e-3, atol=1e-3, equal_nan=True)


def tight_budget(model: torch.nn.Module) -> int:
    """Room for the buffers and a little more than the largest block, so that most weights stream."""
    lists = [one for one in model.modules() if isinstance(one, torch.nn.ModuleList)]
    owners = [one for one in model.modules() if one is not model and any(True for _ in one.parameters(recurse=False))]
    blocks = [block.parameters() for block in chain(owners, *lists) if block is not None]
    sizes = [sum(tensor.nbytes + 256 for tensor in tensors) for tensors in (model.buffers(), *blocks)]
    return sizes[0] + max(sizes[1:]) * 3 // 2


@torch.no_grad()
def compare(class_name: str, folder: str) -> str:
    """Returns how far the architecture could be compared, and raises if it differs."""
    try:
        cls = getattr(transformers, class_name)
        save_tiny(cls, folder)
        torch.manual_seed(0)
        reference = cls.from_pretrained(folder)
    except Exception:
        return "skipped"
    try:
        expected = outputs(reference)
    except Exception:
        expected = None
    budget = tight_budget(reference)

    torch.manual_seed(0)
    model = ferry.from_pretrained(cls, folder, DEVICE, budget=budget, host_budget=0)
    assert ties(model) == ties(reference) and not model.training
    assert_same(model, reference, expected)
    ferry.restore(model)

    with init_empty_weights():
        model = cls(reference.config).eval()
    assert_same(ferry.offload(model, DEVICE, budget=budget, checkpoint=folder), reference, expected)
    ferry.restore(model)
    return "same tensors" if expected is None else "same tensors and outputs"


def main() -> None:
    classes = architectures()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(classes), help="such as mixtral; by default all")
    ferry.sim.enable()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts: collections.Counter[str] = collections.Counter()
    for model_type in parser.parse_args().model_types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result, detail = compare(classes[model_type], folder), ""
            except Exception as error:
                result, detail = "FAILED", f": {error!r:.400}"
        counts[result] += 1
        print(f"{model_type}: {result}{detail}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {what}" for what, count in counts.items()))
    sys.exit(counts["FAILED"] > 0)


if __name__ == "__main__":
    main()
