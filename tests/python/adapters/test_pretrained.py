"""`from_pretrained` and `offload(checkpoint=...)` against the libraries' own loaders, on tiny models."""

import contextlib
import gc
import json
import sys
import threading
import weakref

import diffusers
import peft
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM as Causal

import torchferry as ferry
from torchferry._adapters.transformers import TRANSFORMERS
from torchferry._offload.checkpoint import match_checkpoint

pytestmark = pytest.mark.frameworks

DEVICE = "sim:1"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
TOKENS = torch.arange(3, 9).view(1, 6)
ARCHITECTURES = {
    "tied": (Causal, transformers.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "renamed": (Causal, transformers.GPTNeoXConfig(**SIZES, vocab_size=64)),
    "fused experts": (Causal, transformers.MixtralConfig(**TEXT, num_local_experts=3)),
    "many experts": (Causal, transformers.Qwen3MoeConfig(**TEXT, num_experts=12, moe_intermediate_size=8)),
    "composite": (
        transformers.AutoModelForImageTextToText,
        transformers.LlavaConfig(text_config=TEXT, vision_config=VISION),
    ),
    "tied head bias": (
        transformers.AutoModelForMaskedLM,
        transformers.BertConfig(**SIZES, vocab_size=64, max_position_embeddings=8),
    ),
}


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def save(folder, auto=Causal, config=None, **options):
    model = auto.from_config(config or transformers.LlamaConfig(**TEXT))
    for parameter in model.parameters():
        parameter.add_(torch.rand_like(parameter) / 100)
    model.save_pretrained(folder, **options)


def edit(folder, change, **config):
    state = load_file(folder / "model.safetensors")
    state = {name: tensor.clone() for name, tensor in state.items()}
    change(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def logits(model):
    return model(TOKENS)[0]


def assert_same(model, reference, run=logits):
    tolerance = 1e-2 if reference.dtype.itemsize == 2 else 1e-5
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0, check_device=False)
    torch.testing.assert_close(run(model).cpu(), run(reference), rtol=tolerance, atol=tolerance)


def assert_loads(auto, folder, run=logits, **options):
    torch.manual_seed(1)
    reference = auto.from_pretrained(folder, **options)
    torch.manual_seed(1)
    budget = sum(parameter.nbytes for parameter in reference.parameters()) * 3 // 4
    model = ferry.from_pretrained(auto, folder, DEVICE, budget=budget, host_budget=0, **options)
    assert type(model) is type(reference) and not model.training
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    assert_same(model, reference, run)
    return model, reference


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_saved_folder_loads_both_ways(tmp_path, kind):
    auto, config = ARCHITECTURES[kind]
    save(tmp_path, auto, config, max_shard_size="20KB")
    model, reference = assert_loads(auto, tmp_path)
    assert_same(ferry.restore(model), reference)

    with init_empty_weights():
        empty = auto.from_config(config).eval()
    matched = match_checkpoint(empty, tmp_path).stored
    assert all(stored.ranges for stored in matched.values()) and all(one.is_meta for one in empty.parameters())
    assert_same(ferry.offload(empty, DEVICE, budget="80KiB", checkpoint=tmp_path), reference)


def test_dtype_keeps_some_layers_in_float32(tmp_path):
    auto = transformers.AutoModelForSeq2SeqLM
    save(tmp_path, auto, transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2))
    model, _ = assert_loads(auto, tmp_path, lambda one: one(TOKENS, decoder_input_ids=TOKENS)[0], dtype=torch.float16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}


def test_a_variant_in_a_subfolder_with_generation_settings(tmp_path):
    save(tmp_path / "inner", variant="small")
    transformers.GenerationConfig(max_new_tokens=2).save_pretrained(tmp_path / "inner")
    model, _ = assert_loads(Causal, tmp_path, subfolder="inner", variant="small")
    assert model.generate(TOKENS.to(DEVICE)).shape == (1, 8)


def test_a_bin_file_without_a_dtype_in_its_config(tmp_path):
    save(tmp_path, config=ARCHITECTURES["tied"][1])
    torch.save(Causal.from_pretrained(tmp_path).double().state_dict(), tmp_path / "pytorch_model.bin")
    edit(tmp_path, dict.clear, dtype=None)
    (tmp_path / "model.safetensors").unlink()
    assert assert_loads(Causal, tmp_path)[0].dtype == torch.float64


def test_a_tie_that_hides_another_tensor_is_undone_or_refused(tmp_path):
    save(tmp_path)
    edit(tmp_path, lambda state: None, tie_word_embeddings=True)
    model, reference = assert_loads(Causal, tmp_path)
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    with pytest.raises(ValueError, match=r"'lm_head.weight'.*different values"):
        ferry.offload(Causal.from_config(reference.config), DEVICE, checkpoint=tmp_path)


def test_an_adapters_folder_brings_its_base_model(tmp_path):
    save(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(Causal.from_pretrained(tmp_path / "base"), settings).save_pretrained(tmp_path / "adapter")
    model = ferry.from_pretrained(Causal, tmp_path / "adapter", DEVICE, host_budget=0)
    assert_same(model, Causal.from_pretrained(tmp_path / "adapter"))


def test_a_missing_expert_is_named(tmp_path):
    save(tmp_path, *ARCHITECTURES["fused experts"])
    edit(tmp_path, lambda state: state.pop("model.layers.1.block_sparse_moe.experts.2.w3.weight"))
    with pytest.raises(ValueError, match=r"'model.layers.1.mlp.experts.gate_up_proj'"):
        ferry.offload(Causal.from_config(ARCHITECTURES["fused experts"][1]), DEVICE, checkpoint=tmp_path)


def test_a_new_head_is_initialised_and_is_all_that_trains(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    save(tmp_path)
    assert_loads(auto, tmp_path, num_labels=3)
    model, report = ferry.from_pretrained(auto, tmp_path, DEVICE, train=True, output_loading_info=True)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained == set(report["missing_keys"]) == {"score.weight"}


def to_float8(state):
    for name in [name for name in state if name.endswith("proj.weight")]:
        scale = state[name].view(2, 16, 2, 16).abs().amax((1, 3)) / 448
        state[name] = (state[name] / torch.kron(scale, torch.ones(16, 16))).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = scale


def test_float8_scales_are_applied_or_the_folder_is_refused(tmp_path):
    save(tmp_path)
    edit(tmp_path, to_float8)
    with pytest.raises(ValueError, match=r"weight_scale_inv.*quantization_config"):
        ferry.from_pretrained(Causal, tmp_path, DEVICE)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    edit(tmp_path, lambda state: None, quantization_config=settings)
    if TRANSFORMERS.is_older_than("5.4"):
        pytest.importorskip("triton")  # the library asks for it first
    refused = pytest.raises(ImportError, match=r"transformers 5\.4 or newer")
    with refused if TRANSFORMERS.is_older_than("5.4") else contextlib.nullcontext():
        assert_loads(Causal, tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))


def in_torchao():
    pytest.importorskip("torchao", minversion="0.16")
    quantization = pytest.importorskip("torchao.quantization")
    return transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2))


QUANTIZATIONS = {
    "4 bits": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "nested": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "8 bits": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": in_torchao,
}


@pytest.mark.parametrize("host_budget", [0, None])
@pytest.mark.parametrize("kind", QUANTIZATIONS)
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels
def test_a_quantized_folder_streams_from_disk_or_host_memory(tmp_path, kind, host_budget):
    if host_budget == 0 and TRANSFORMERS.is_older_than("5.4"):
        pytest.skip("needs transformers 5.4")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8}
    save(tmp_path / "plain", config=transformers.LlamaConfig(**TEXT | sizes))
    settings = QUANTIZATIONS[kind]()
    Causal.from_pretrained(tmp_path / "plain", quantization_config=settings, device_map="cpu").save_pretrained(tmp_path)
    reference = Causal.from_pretrained(tmp_path, device_map="cpu")
    with pytest.raises(ValueError, match=r"quantized.*from_pretrained|no tensor"):
        ferry.offload(Causal.from_pretrained(tmp_path / "plain"), DEVICE, checkpoint=tmp_path)
    model = ferry.from_pretrained(Causal, tmp_path, DEVICE, budget="180KiB", host_budget=host_budget)
    assert ("0.00 MiB pinned" if host_budget == 0 else "0.00 MiB on disk") in repr(model)
    expected = logits(reference)
    torch.testing.assert_close(logits(model).cpu(), expected, rtol=2e-2, atol=2e-2)
    assert all(one.state.CB is None for one in model.modules() if hasattr(one, "init_8bit_state"))
    torch.testing.assert_close(
        logits(ferry.offload(model, DEVICE, budget="220KiB")).cpu(), expected, rtol=2e-2, atol=2e-2
    )
    torch.testing.assert_close(logits(ferry.restore(model)), expected, rtol=2e-2, atol=2e-2)


@torch.compiler.set_stance("force_eager")
@pytest.mark.filterwarnings("ignore:Merge lora module to 8-bit")
def test_restore_brings_home_the_scales_of_merged_8_bit_weights(tmp_path):
    save(tmp_path, config=transformers.LlamaConfig(**TEXT))
    model = Causal.from_pretrained(tmp_path, quantization_config=QUANTIZATIONS["8 bits"](), device_map="cpu")
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    merged = ferry.offload(tuned, DEVICE, train=True).merge_and_unload()
    expected = logits(merged).cpu()
    torch.testing.assert_close(logits(ferry.restore(tuned).get_base_model()), expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("kind", ["tied", "fused experts"])
@pytest.mark.skipif(TRANSFORMERS.is_older_than("5.27"), reason="needs transformers 5.27")
def test_an_adapter_is_merged_into_weights_on_disk_and_saved_shard_by_shard(tmp_path, kind, monkeypatch):
    def merged(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(model, settings)
        for parameter in (one for name, one in tuned.named_parameters() if "lora" in name):
            parameter.fill_(0.05)
        return tuned.merge_and_unload()

    def write(shard, *args, **kwargs):
        read_before_each.append(len(read))
        return save_file(shard, *args, **kwargs)

    save(tmp_path / "base", *ARCHITECTURES[kind])
    reference = merged(Causal.from_pretrained(tmp_path / "base"))
    monkeypatch.setattr(sys.modules["torchferry._offload.attach.steps"], "total_memory", lambda: 0)
    model = merged(ferry.from_pretrained(Causal, tmp_path / "base", DEVICE, budget="64KiB", host_budget=0))
    read, read_before_each, read_ranges = [], [], ferry._C.read_ranges
    monkeypatch.setattr(ferry._C, "read_ranges", lambda ranges, to: (read.append(to.nbytes), read_ranges(ranges, to)))
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write)
    model.save_pretrained(tmp_path / "merged", max_shard_size="50KB")
    assert read_before_each[0] < read_before_each[-1]
    torch.testing.assert_close(Causal.from_pretrained(tmp_path / "merged").state_dict(), reference.state_dict())


@pytest.mark.parametrize("host_budget", [0, None])
def test_a_gguf_file_of_diffusers_stays_quantized(tmp_path, host_budget):
    gguf = pytest.importorskip("gguf")
    cls, path = diffusers.FluxTransformer2DModel, str(tmp_path / "flux.gguf")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    saved = cls(in_channels=32, num_layers=2, num_single_layers=4, axes_dims_rope=(4, 4, 8), **sizes)
    saved.save_config(tmp_path)
    writer, kind = gguf.GGUFWriter(path, "flux"), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in saved.state_dict().items():
        is_matrix = tensor.dim() == 2
        values = gguf.quantize(tensor.numpy(), kind) if is_matrix else tensor.numpy()
        writer.add_tensor(name, values, raw_dtype=kind if is_matrix else None)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()

    def run(model):
        x, ids = torch.ones(1, 2, 32), torch.zeros(2, 3)
        return model(x, x, x[:, 0], torch.ones(1), ids, ids).sample

    settings = {"config": str(tmp_path), "torch_dtype": torch.float32}
    quantized = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    reference = cls.from_single_file(path, quantization_config=quantized, **settings)
    model = ferry.from_pretrained(cls, path, DEVICE, budget="110KiB", host_budget=host_budget, **settings)
    assert ("0.00 MiB pinned" if host_budget == 0 else "0.00 MiB on disk") in repr(model)
    torch.testing.assert_close(run(model).cpu(), run(reference), rtol=1e-4, atol=1e-4)


def test_only_what_stays_in_memory_is_read_and_nothing_keeps_the_model(tmp_path, monkeypatch):
    save(tmp_path, *ARCHITECTURES["fused experts"])
    read, read_ranges = [], ferry._C.read_ranges
    monkeypatch.setattr(ferry._C, "read_ranges", lambda ranges, to: (read.append(to.nbytes), read_ranges(ranges, to)))
    model = ferry.from_pretrained(Causal, tmp_path, DEVICE, budget="60KiB", host_budget=0)
    assert sum(read) < (tmp_path / "model.safetensors").stat().st_size // 4
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_loader_function_that_was_imported_during_a_load_is_the_original_afterwards(tmp_path):
    class Imports(transformers.LlamaForCausalLM):
        def post_init(self):
            super().post_init()
            imported.append(transformers.modeling_utils.load_state_dict)

    imported = []
    save(tmp_path)
    alive = weakref.ref(ferry.from_pretrained(Imports, tmp_path, DEVICE))
    gc.collect()
    assert alive() is None
    assert {type(one) for one in imported[0](str(tmp_path / "model.safetensors")).values()} == {torch.Tensor}


def test_a_model_that_streams_from_a_folder_may_be_saved_into_it(tmp_path):
    save(tmp_path)
    reference = Causal.from_pretrained(tmp_path)
    model = ferry.from_pretrained(Causal, tmp_path, DEVICE, budget="80KiB", host_budget=0)
    model.save_pretrained(tmp_path)
    assert_same(model, reference)
    assert_same(Causal.from_pretrained(tmp_path), reference)


@pytest.mark.skipif(TRANSFORMERS.is_older_than("5.4"), reason="its load_adapter leaves the adapter on the CPU")
def test_an_adapter_of_a_model_beyond_host_memory_is_saved_and_loaded_without_its_weights(tmp_path, monkeypatch):
    def load():
        return ferry.from_pretrained(Causal, tmp_path, DEVICE, budget="80KiB", host_budget=0)

    save(tmp_path)
    monkeypatch.setattr(sys.modules["torchferry._offload.attach.steps"], "total_memory", lambda: 0)
    tuned = peft.get_peft_model(load(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    first, second = load(), load()
    with monkeypatch.context() as patch:
        patch.setattr(ferry._C, "read_ranges", pytest.fail)
        tuned.save_pretrained(tmp_path / "adapter")
        first = peft.PeftModel.from_pretrained(first, tmp_path / "adapter", torch_device="cpu")
        second.load_adapter(str(tmp_path / "adapter"))
    torch.testing.assert_close([logits(first), logits(second)], [logits(tuned)] * 2)


def test_another_thread_loads_as_always_meanwhile(tmp_path):
    save(tmp_path)
    others = []

    class Meanwhile:
        @staticmethod
        def from_pretrained(folder):
            thread = threading.Thread(target=lambda: others.append(Causal.from_pretrained(folder)))
            thread.start()
            thread.join()
            return Causal.from_pretrained(folder)

    assert_same(ferry.from_pretrained(Meanwhile, tmp_path, DEVICE), others[0])
    assert all(type(parameter) is torch.nn.Parameter for parameter in others[0].parameters())


@pytest.mark.parametrize(
    ("cls", "name", "options", "error", "message"),
    [
        ("llama", "", {}, TypeError, "must be a class"),
        (Causal, "", {"device_map": "auto"}, TypeError, "Leave out device_map"),
        (Causal, "", {"host_budget": "much"}, ValueError, "much"),
        (Causal, "chat.GGUF", {}, ValueError, "gguf_file"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_loaded(tmp_path, cls, name, options, error, message):
    with pytest.raises(error, match=message):
        ferry.from_pretrained(cls, tmp_path / name, DEVICE, **options)


def unet():
    kinds = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return diffusers.UNet2DModel(4, block_out_channels=[8, 8], norm_num_groups=2, layers_per_block=1, **kinds)


def denoised(model):
    return model(torch.ones(1, 3, 4, 4, dtype=model.dtype), 3).sample


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        ({"variant": "ema", "max_shard_size": "20KB"}, {"variant": "ema"}),
        ({"safe_serialization": False}, {"use_safetensors": False, "torch_dtype": torch.float64}),
    ],
)
def test_a_diffusers_model_loads_both_ways(tmp_path, saving, loading):
    unet().save_pretrained(tmp_path, **saving)
    _, reference = assert_loads(diffusers.UNet2DModel, tmp_path, denoised, **loading)
    assert_same(ferry.offload(unet().type(reference.dtype), DEVICE, checkpoint=tmp_path), reference, denoised)


def test_older_names_of_diffusers_attention_are_read(tmp_path):
    reference = unet().eval()
    reference.save_pretrained(tmp_path)
    state = {name.replace("to_q", "query"): tensor for name, tensor in reference.state_dict().items()}
    assert state.keys() != reference.state_dict().keys()
    save_file(state, tmp_path / "diffusion_pytorch_model.safetensors")
    assert_loads(diffusers.UNet2DModel, tmp_path, denoised)
    assert_same(ferry.offload(unet(), DEVICE, checkpoint=tmp_path), reference, denoised)


def test_a_pipeline_loads_its_models(tmp_path):
    def image(pipeline):
        return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    reference = diffusers.DDIMPipeline(unet(), diffusers.DDIMScheduler())
    reference.save_pretrained(tmp_path)
    pipeline = ferry.from_pretrained(diffusers.DiffusionPipeline, tmp_path, DEVICE, budget="40KiB", host_budget=0)
    torch.testing.assert_close(image(pipeline), image(reference), rtol=1e-3, atol=1e-3)
