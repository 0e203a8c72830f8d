"""The workload of a mixture of experts that generates tokens under three budgets."""

import copy
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import torchferry as ferry
from torchferry._adapters import transformers
from torchferry._tools.bench.contest import Contender, Contest, Request, Run, placed, require, result_of
from torchferry._tools.bench.model import TOLERANCE, built, weight_bytes
from torchferry._tools.bench.workloads.language import device_map

FULL = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 64, "num_attention_heads": 16}
TOY = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 32, "num_attention_heads": 4, "vocab_size": 99}
LAYERS, EXPERTS_PER_TOKEN = 12, 8
SHARES = (0.25, 0.5, 0.75)
PROMPTS = ("Why is the sky blue?", "Write a Python function that reverses a list.", "Plan three days in Lisbon for me.")


def contests(request: Request) -> Iterator[Contest]:
    library = require("transformers")
    library.logging.disable_progress_bar()
    require("accelerate")
    with tempfile.TemporaryDirectory() as folder:
        if request.model is None:
            sizes = FULL if request.is_full_size else TOY
            config = library.Qwen3MoeConfig(**sizes, num_hidden_layers=LAYERS, num_experts_per_tok=EXPERTS_PER_TOKEN)
            make = partial(library.AutoModelForCausalLM.from_config, config, dtype=torch.bfloat16)
            built(request.machine, make, torch.bfloat16).save_pretrained(folder)
        load = partial(library.AutoModelForCausalLM.from_pretrained, request.model or folder, dtype=torch.bfloat16)
        model = load()
        texts = [_answered(request, model, prompt) for prompt in PROMPTS[: 1 if request.quick else None]]
        for share in SHARES[1:2] if request.quick else SHARES:
            yield _contest(request, model, load, texts, share)


def _answered(request: Request, model: Any, prompt: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A prompt's tokens and those of an answer. All contenders follow it, so that rounding cannot part their ways."""
    count = 2 if request.quick else 24
    if request.model is None:
        return torch.randint(model.config.vocab_size, (1, 32)), torch.randint(model.config.vocab_size, (1, count))
    tokenizer = require("transformers").AutoTokenizer.from_pretrained(request.model)
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return ids, model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False)[:, ids.shape[1] :]


def _contest(
    request: Request, model: Any, load: Any, texts: list[tuple[torch.Tensor, torch.Tensor]], share: float
) -> Contest:
    machine, device, budget = request.machine, request.machine.device, int(share * weight_bytes(model))

    @torch.no_grad()
    def decoding(model: Any) -> Run:
        """A run is the tokens of all answers. The prompts are read once, beforehand."""
        caches = [model(prompt.to(device)).past_key_values for prompt, _ in texts]
        answers = [answer.to(device).split(1, dim=1) for _, answer in texts]

        def answer(cache: Any, tokens: list[torch.Tensor]) -> list[torch.Tensor]:
            logits = [model(token, past_key_values=cache).logits for token in tokens]
            cache.crop(-len(tokens))
            return logits

        return torch.no_grad()(lambda: list(itertools.chain(*map(answer, caches, answers))))

    def mapped() -> Run:
        """What `from_pretrained(device_map=...)` does, which itself does not take the simulator."""
        places, skipped = device_map(model, device, budget), transformers.skip_keys(model)
        return decoding(require("accelerate").dispatch_model(load(), places, skip_keys=list(skipped)))

    contenders: list[Contender] = [
        placed("resident", "limit", machine, lambda: decoding(copy.deepcopy(model).to(device))),
        placed("torchferry", "torchferry", machine, lambda: decoding(ferry.offload(load(), device, budget=budget))),
        placed("device_map", "peer", machine, mapped),
    ]
    for contender in contenders:
        contender.batches_per_run = sum(answer.numel() for _, answer in texts)
    name = request.model or ("a random Qwen3 MoE" if request.is_full_size else "a random toy Qwen3 MoE")
    return Contest(
        request.workload,
        "up",
        f"per token of {len(texts)} answers, from {name} in bfloat16",
        weight_bytes(model),
        contenders,
        result_of(contenders[0]),
        case=f"a budget of {share:.0%}",
        tolerance=TOLERANCE,
        measures_memory=True,
        has_long_runs=True,
    )
