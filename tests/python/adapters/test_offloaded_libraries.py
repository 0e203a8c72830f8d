"""PEFT, diffusers and the quantizers on offloaded models. The oracle is the same model, resident."""

import copy
import gc

import bitsandbytes as bnb
import diffusers
import peft
import pytest
import torch
import transformers
from torch import nn

import torchferry as ferry

pytestmark = pytest.mark.frameworks

DEVICE = torch.device("sim:1")
IDS = torch.arange(16).view(2, 8) + 3
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


@pytest.fixture(autouse=True)
def _for_the_simulator(monkeypatch):
    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cpu")  # safetensors does not know sim
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its kernels
        yield


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()


def in_4_bits(model):
    for layer in model.model.layers:
        for name, linear in list(layer.named_modules()):
            if isinstance(linear, nn.Linear):
                packed = bnb.nn.Linear4bit(linear.in_features, linear.out_features, False, quant_type="nf4")
                packed.weight.data = linear.weight.data
                layer.set_submodule(name, packed)
    model.is_loaded_in_4bit = True
    return model


def in_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model.model.layers, Int8WeightOnlyConfig())
    return model


def in_float8(model):
    diffusers.hooks.apply_layerwise_casting(model.model.layers, torch.float8_e4m3fn, torch.float32, ("lora",))
    return model


def in_gguf(model):
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    for layer in model.model.layers:
        for name, linear in list(layer.named_modules()):
            if isinstance(linear, nn.Linear):
                packed = GGUFLinear(linear.in_features, linear.out_features, compute_dtype=torch.float32)
                codes = gguf.quantize(linear.weight.detach().numpy(), gguf.GGMLQuantizationType.Q8_0)
                packed.weight = GGUFParameter(torch.from_numpy(codes), quant_type=gguf.GGMLQuantizationType.Q8_0)
                layer.set_submodule(name, packed)
    return model


QUANTIZERS = [in_4_bits, in_torchao, in_float8, in_gguf]
BUDGET, QUANTIZED_BUDGET = 500_000, 140_000  # three blocks, in float32 and in 8 bits


def allocated():
    gc.collect()
    return torch.sim.memory_allocated(DEVICE)


@torch.no_grad()
def assert_agree(model, resident):
    outputs = (one(IDS.to(next(one.parameters()).device)).logits.cpu() for one in (model, resident))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("quantize", QUANTIZERS)
def test_quantized_weights_stream_and_come_back(quantize):
    resident, before = quantize(llama()).to(DEVICE), allocated()
    model = ferry.offload(quantize(llama()).requires_grad_(False), DEVICE, budget=QUANTIZED_BUDGET)
    assert_agree(model, resident)
    downloads = ferry.sim.counters()["d2h"]
    with torch.no_grad():
        model.model.layers[3].mlp(torch.ones(64))
    assert ferry.sim.counters()["d2h"] == downloads
    assert allocated() - before < 1.2 * QUANTIZED_BUDGET  # the allocator rounds small tensors up
    assert_agree(model.to(DEVICE), resident)
    for name, values in model.state_dict().items():
        expected = resident.state_dict()[name]
        assert type(values) is type(expected) and (values.shape, values.dtype) == (expected.shape, expected.dtype)
    assert_agree(ferry.restore(model).to(DEVICE), resident)


def losses(model):
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD([one for one in model.train().parameters() if one.requires_grad], 0.5), []
    for _ in range(3):
        loss = model(input_ids=IDS.to(DEVICE), labels=IDS.to(DEVICE)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.item())
    assert seen[0] != seen[-1]
    return seen


@pytest.mark.parametrize("quantize", QUANTIZERS)
def test_a_lora_trains_on_a_quantized_base(quantize):
    def adapted():
        if quantize is in_float8:
            return quantize(peft.get_peft_model(llama(), peft.LoraConfig(**LORA)).base_model.model)
        model = quantize(llama())
        model.hf_quantizer = transformers.quantizers.AutoHfQuantizer.from_config(torchao_config())
        return peft.get_peft_model(model.to(DEVICE).cpu(), peft.LoraConfig(**LORA))

    def torchao_config():
        from torchao.quantization import Int8WeightOnlyConfig

        return transformers.TorchAoConfig(Int8WeightOnlyConfig())

    assert losses(ferry.offload(adapted(), DEVICE, budget=QUANTIZED_BUDGET + 30_000, train=True)) == losses(
        adapted().to(DEVICE)
    )


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, lora_dropout=0.1, modules_to_save=["lm_head"]),
        peft.LoraConfig(**LORA, use_dora=True),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "dora", "prompt"],
)
@pytest.mark.parametrize("offload_first", [False, True])
def test_adapters_train_and_are_saved(config, offload_first, tmp_path):
    def adapt(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, copy.deepcopy(config))

    def place(model):
        return ferry.offload(model, DEVICE, budget=BUDGET, train=True)

    model = adapt(place(llama().requires_grad_(False))) if offload_first else place(adapt(llama()))
    resident = adapt(llama().to(DEVICE)).to(DEVICE) if offload_first else adapt(llama()).to(DEVICE)
    assert losses(model.to(DEVICE)) == losses(resident)
    model.save_pretrained(tmp_path)
    assert_agree(peft.PeftModel.from_pretrained(llama(), tmp_path), resident.eval())


@pytest.mark.parametrize("how", ["offload", "dispatch", "from_pretrained"])
def test_a_lora_is_loaded_and_merged(how, tmp_path):
    resident = peft.get_peft_model(llama(), peft.LoraConfig(**LORA))
    resident.save_pretrained(tmp_path / "lora")
    llama().save_pretrained(tmp_path / "base")
    if how == "offload":
        model = ferry.offload(llama(), DEVICE, budget=BUDGET)
    elif how == "dispatch":
        model = ferry.dispatch(llama(), {"lm_head": DEVICE, "model": "cpu"})
    else:
        model = ferry.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "base", DEVICE, budget=BUDGET)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "lora")
    assert_agree(model, resident)
    model = model.merge_and_unload()
    assert_agree(model, resident)
    model.save_pretrained(tmp_path / "merged")
    assert_agree(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), resident)
    assert_agree(ferry.restore(model), resident)


def test_a_lora_is_merged_into_4_bit_weights_within_the_budget():
    def adapted():
        return peft.get_peft_model(in_4_bits(llama()).to(DEVICE).cpu(), peft.LoraConfig(**LORA)).requires_grad_(False)

    resident = adapted().to(DEVICE).merge_and_unload()
    model = ferry.offload(adapted(), DEVICE, budget=QUANTIZED_BUDGET // 2)
    before = allocated()
    model = model.merge_and_unload()
    assert allocated() <= before
    assert_agree(model, resident)
    torch.testing.assert_close(model.state_dict(), resident.state_dict(), check_device=False)
    assert_agree(ferry.restore(model).to(DEVICE), resident)


def test_a_lora_trains_on_fused_experts_after_the_vocabulary_has_grown():
    def adapted(place):
        torch.manual_seed(0)
        config = transformers.MixtralConfig(**llama().config.to_diff_dict(), num_local_experts=2)
        model = place(transformers.MixtralForCausalLM(config).requires_grad_(False))
        model.resize_token_embeddings(70, mean_resizing=False)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_parameters=["experts.down_proj"]))

    streamed = adapted(lambda model: ferry.offload(model, DEVICE, budget=BUDGET, train=True))
    assert losses(streamed) == losses(adapted(lambda model: model.to(DEVICE)))


def test_trainer_trains_and_resumes_from_disk(tmp_path, monkeypatch):
    def run(model, folder, resume=None):
        torch.manual_seed(2)
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA, task_type="CAUSAL_LM"))
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 1}
        arguments = transformers.TrainingArguments(folder, gradient_checkpointing=True, report_to=[], **settings)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]
        )
        trainer.train(resume)
        return ferry.to(peft.get_peft_model_state_dict(model), "cpu")

    def streamed():
        options = {"budget": BUDGET, "host_budget": 0, "train": True, "use_kernels": False}
        return ferry.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "base", DEVICE, **options)

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(DEVICE))
    llama().save_pretrained(tmp_path / "base")
    expected = run(llama().to(DEVICE), tmp_path / "resident")
    torch.testing.assert_close(run(streamed(), tmp_path / "first"), expected, rtol=0, atol=0)
    torch.testing.assert_close(run(streamed(), tmp_path / "second", str(tmp_path / "first/checkpoint-2")), expected)


def test_a_pipeline_runs_under_one_budget_with_a_lora(tmp_path):
    def build():
        torch.manual_seed(0)
        text = transformers.CLIPTextConfig(
            hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
        )
        unet = diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(32, 32),
            layers_per_block=1,
            cross_attention_dim=16,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        )
        text.vocab_size = 64
        pipe = diffusers.StableDiffusionPipeline(
            diffusers.AutoencoderKL(block_out_channels=(32,)),
            transformers.CLIPTextModel(text),
            None,
            unet,
            diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
            None,
            None,
            requires_safety_checker=False,
        )
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def image(pipe):
        prompt = pipe.text_encoder(IDS[:1].to(pipe.device))[0]
        options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
        return pipe(prompt_embeds=prompt, generator=torch.Generator().manual_seed(0), **options).images.cpu()

    tuned = build().unet
    tuned.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q"], init_lora_weights=False))
    lora = {f"unet.{name}": values for name, values in peft.get_peft_model_state_dict(tuned).items()}
    reference, before = build(), allocated()
    pipe = ferry.offload(build(), DEVICE, budget="1MiB")
    torch.testing.assert_close(image(pipe), image(reference))
    assert allocated() - before < 1.2 * 2**20
    for change in (
        lambda one: one.load_lora_weights(dict(lora)),
        lambda one: (one.fuse_lora(), one.unload_lora_weights()),
    ):
        change(pipe), change(reference)
        torch.testing.assert_close(image(pipe), image(reference))
    pipe.vae.double().float()
    torch.testing.assert_close(image(ferry.restore(pipe)), image(reference))
