"""The workloads of a Llama with random weights, of which a third fit on the device: generation and a LoRA step."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import torchferry as ferry
from torchferry._tools.bench.contest import Contender, Contest, Request, Run, placed, require, result_of
from torchferry._tools.bench.model import TOLERANCE, Adapted, built, input_gradient, trainers, weight_bytes

FULL = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 12, "num_attention_heads": 32}
TOY = {"hidden_size": 64, "intermediate_size": 172, "num_hidden_layers": 9, "num_attention_heads": 2, "vocab_size": 99}
PROMPT_TOKENS, RANK = 32, 8


def _llama(request: Request) -> Any:
    transformers = require("transformers")
    config = transformers.LlamaConfig(**(FULL if request.is_full_size else TOY))
    make = partial(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.bfloat16)
    return built(request.machine, make, torch.bfloat16)


def _contest(request: Request, task: str, model: Any, contenders: list[Contender]) -> Contest:
    """The first contender is the resident model."""
    return Contest(
        request.workload,
        "up",
        f"{task}, with room for a third of {'a Llama' if request.is_full_size else 'a toy Llama'} in bfloat16",
        weight_bytes(model),
        contenders,
        result_of(contenders[0]),
        tolerance=TOLERANCE,
        measures_memory=True,
        has_long_runs=True,
    )


def _count_up(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Chooses the next token whatever the model says, so that rounding cannot send two runs down different paths."""
    return torch.zeros_like(scores).index_fill_(1, tokens.new_full((1,), tokens.shape[1]), 1)


def device_map(model: Any, device: torch.device, budget: int) -> dict[str, Any]:
    """Keeps on the device as much as leaves room in the budget for the layer that accelerate is loading."""
    layers = model.model.layers
    kept = (budget - weight_bytes(model) + weight_bytes(layers)) // weight_bytes(layers[0]) - 1
    others = ["lm_head", *(f"model.{name}" for name, module in model.model.named_children() if module is not layers)]
    place = device.index if device.type == "cuda" else str(device)
    streamed = {f"model.layers.{index}": place if index < kept else "cpu" for index in range(len(layers))}
    return dict.fromkeys(others, place) | streamed


def generation(request: Request) -> Iterator[Contest]:
    accelerate, machine, device = require("accelerate"), request.machine, request.machine.device
    model, count = _llama(request).eval(), 8 if request.is_full_size else 2
    budget, prompt = weight_bytes(model) // 3, torch.randint(3, model.config.vocab_size, (1, PROMPT_TOKENS)).to(device)
    settings = {"max_new_tokens": count, "logits_processor": [_count_up], "pad_token_id": 0, "do_sample": False}

    def generating(model: Any) -> Run:
        return lambda: model.generate(prompt, output_logits=True, return_dict_in_generate=True, **settings).logits

    def resident() -> Run:
        return generating(copy.deepcopy(model).to(device))

    def offloaded() -> Run:
        return generating(ferry.offload(copy.deepcopy(model), device, budget=budget))

    def dispatched() -> Run:
        return generating(accelerate.dispatch_model(copy.deepcopy(model), device_map(model, device, budget)))

    contenders = [
        placed("resident", "limit", machine, resident),
        placed("torchferry", "torchferry", machine, offloaded),
        placed("accelerate", "peer", machine, dispatched),
    ]
    yield _contest(request, f"{count} tokens after a prompt of {PROMPT_TOKENS}", model, contenders)


def fine_tuning(request: Request) -> Iterator[Contest]:
    device, model = request.machine.device, _llama(request).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj, RANK), Adapted(attention.v_proj, RANK)
    labels = torch.randint(model.config.vocab_size, (8, 1024) if request.is_full_size else (2, 16))
    x, labels = model.get_input_embeddings().weight[labels].to(device), labels.to(device)

    def step(model: Any) -> Run:
        """With a rate of zero the optimizer does all its work, and every step must still give the same gradient."""
        optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=0)

        def run() -> Any:
            gradient = input_gradient(lambda x: model(inputs_embeds=x, labels=labels, use_cache=False).loss, x)
            optimizer.step()
            optimizer.zero_grad()
            return gradient

        return run

    budget = weight_bytes(model) // 3
    with trainers(model, lambda model: model.model.layers, step, budget, request.machine) as contenders:
        yield _contest(request, f"a LoRA step on {labels.numel():,} tokens with checkpoints", model, contenders)
