"""Small random models of the common families give the CPU's results."""

import copy

import pytest
import torch
from offload_models import DEVICE, counted

import torchferry as ferry

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
WHISPER = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 3), ("attention_heads", 2), ("ffn_dim", 64))
}
FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 4, "n_head": 2, "n_positions": 32, **TOKENS}),
    "llama": ("LlamaForCausalLM", {**SIZES, **TOKENS}),
    "mixtral": ("MixtralForCausalLM", {**SIZES, **TOKENS, "num_key_value_heads": 2, "num_local_experts": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 3, "num_heads": 2, "decoder_start_token_id": 0, **TOKENS},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            **WHISPER,
            **TOKENS,
            "d_model": 32,
            "num_mel_bins": 8,
            "max_source_positions": 16,
            "decoder_start_token_id": 1,
            "begin_suppress_tokens": None,
        },
    ),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 16, "patch_size": 8}),
}


def build(family):
    name, settings = FAMILIES[family]
    cls = getattr(transformers, name)
    return cls(cls.config_class(**settings)).eval()


def results(model, family, device="cpu"):
    """The logits of each step, and the tokens if the model generates any."""
    random = torch.Generator().manual_seed(1)
    if family == "vit":
        return [model(torch.rand(2, 3, 16, 16, generator=random).to(device)).logits.cpu()]
    inputs = (
        torch.rand(2, 8, 32, generator=random)
        if family == "whisper"
        else torch.randint(3, 96, (2, 5), generator=random)
    )
    output = model.generate(
        inputs.to(device), max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return [tensor.cpu() for tensor in (output.sequences, *output.logits)]


def share_of(model, share):
    return int(share * sum(weight.nbytes for weight in model.parameters()))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("share", "inputs_on"), [(0.3, "cpu"), (0.6, DEVICE)])
def test_offload(family, share, inputs_on):
    model = build(family)
    expected = results(model, family)
    ferry.offload(model, DEVICE, budget=share_of(model, share))
    assert model.device == DEVICE
    torch.testing.assert_close(results(model, family, inputs_on), expected)
    torch.testing.assert_close(results(ferry.restore(model), family), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_warm_forward_sends_no_weight_twice(family):
    model, tokens = build(family), torch.tensor([[5, 6, 7]], device=DEVICE)
    ferry.offload(model, DEVICE, budget=share_of(model, 0.6))(tokens)
    assert 0 < counted(lambda: model(tokens))["bytes"] <= share_of(model, 1)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "whisper"])
def test_save_pretrained_while_offloaded_and_stream_from_it(family, tmp_path):
    model = build(family)
    expected, budget = results(model, family), share_of(model, 0.5)
    ferry.offload(model, DEVICE, budget=budget).save_pretrained(tmp_path, max_shard_size="50KB")
    with accelerate.init_empty_weights():
        empty = build(family)
    torch.testing.assert_close(
        results(ferry.offload(empty, DEVICE, budget=budget, checkpoint=tmp_path), family), expected
    )


def test_the_base_model_prefix_may_be_missing_or_extra():
    reference, tokens = build("gpt2"), torch.tensor([[5, 6, 7]])
    with accelerate.init_empty_weights():
        whole, base = build("gpt2"), build("gpt2").transformer
    ferry.offload(whole, DEVICE, budget=share_of(whole, 0.5), checkpoint=reference.transformer.state_dict())
    ferry.offload(base, DEVICE, budget=share_of(base, 0.5), checkpoint=reference.state_dict())
    torch.testing.assert_close(whole(tokens)[0].cpu(), reference(tokens)[0])
    torch.testing.assert_close(base(tokens)[0].cpu(), reference.transformer(tokens)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_dispatch_with_a_map_from_accelerate(family):
    model = build(family)
    expected = results(copy.deepcopy(model), family)
    memory = {1: share_of(model, 0.6), 2: share_of(model, 0.3), "cpu": share_of(model, 2)}
    device_map = accelerate.infer_auto_device_map(model, memory, no_split_module_classes=list(model._no_split_modules))
    assert len(set(device_map.values())) > 1
    torch.testing.assert_close(results(ferry.dispatch(model, device_map), family), expected)
