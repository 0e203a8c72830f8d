"""Generates text with pretrained GPT-2 on simulated devices that are too small for it.

Run it with `python examples/big_model.py`. It needs transformers, accelerate and safetensors, and downloads 550 MB.
"""

import argparse
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

import torchferry as ferry

NAME = "openai-community/gpt2"
DEVICE_MEMORY = 360 << 20  # the weights take 475 MiB
BUDGET = "256MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The ferry left the harbour at dawn, and")
    parser.add_argument("--tokens", type=int, default=12, help="how many to generate")
    options = parser.parse_args()

    simulates_cuda = torch.cuda.is_available() and "no GPU" in torch.cuda.get_device_name()  # under `check --cuda`
    if not simulates_cuda:
        ferry.sim.enable(devices=2)
    ferry.sim.set_memory_limit(DEVICE_MEMORY)
    first = "cuda:0" if simulates_cuda else "sim:0"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer(options.prompt, return_tensors="pt")

    def generate(model: PreTrainedModel) -> list[int]:
        settings = {"max_new_tokens": options.tokens, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
        return list(model.generate(**ferry.to(inputs, model.device), **settings)[0].tolist())

    def show(label: str, model: PreTrainedModel) -> None:
        tokens = generate(model)
        peaks = " + ".join(f"{torch.accelerator.max_memory_allocated(device) >> 20}" for device in (0, 1))
        print(f"{label}, {peaks} MiB on the devices: {tokenizer.decode(tokens)!r}")
        if tokens != expected:
            raise SystemExit("These are not the CPU's tokens.")
        ferry.restore(model)
        for device in (0, 1):
            torch.accelerator.reset_peak_memory_stats(device)

    model = AutoModelForCausalLM.from_pretrained(NAME)
    expected = generate(model)
    print(f"On the CPU, {model.get_memory_footprint() >> 20} MiB: {tokenizer.decode(expected)!r}")

    show("From host memory", ferry.offload(model, first, budget=BUDGET))

    with init_empty_weights():
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME)).eval()
    checkpoint = Path(cached_file(NAME, "model.safetensors"))
    show("From disk", ferry.offload(empty, first, budget=BUDGET, checkpoint=checkpoint))

    device_map = {"": 0} | {f"transformer.h.{layer}": 1 for layer in range(4, 12)}
    show("Over two devices", ferry.dispatch(model, device_map))


if __name__ == "__main__":
    main()
