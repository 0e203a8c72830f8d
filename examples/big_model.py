"""Chats with a pretrained model on a simulated device that is too small for it.

Run it with `python examples/big_model.py`. It needs transformers, and downloads 270 MB.
"""

import argparse

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torchferry as ferry

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE_MEMORY = 160 << 20  # the weights take 256 MiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="What is a ferry?")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    options = parser.parse_args()

    simulates_cuda = torch.cuda.is_available() and "no GPU" in torch.cuda.get_device_name()  # under `check --cuda`
    if not simulates_cuda:
        ferry.sim.enable()
    ferry.sim.set_memory_limit(DEVICE_MEMORY)
    device = "cuda:0" if simulates_cuda else "sim:0"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)

    @sdpa_kernel(SDPBackend.MATH)  # so that the CPU rounds as the simulated device does
    def answer(model: PreTrainedModel) -> str:
        tokens = model.generate(**ferry.to(inputs, model.device), max_new_tokens=options.tokens, do_sample=False)
        return str(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]))

    # What fits in neither budget is read from the file for each token.
    model = ferry.from_pretrained(AutoModelForCausalLM, NAME, device, budget="128MiB", host_budget="64MiB")

    text = answer(model)
    peak = torch.accelerator.max_memory_allocated(0)
    print(f"{model.get_memory_footprint() >> 20} MiB of weights, at most {peak >> 20} MiB on the device: {text!r}")
    if text != (expected := answer(AutoModelForCausalLM.from_pretrained(NAME))):
        raise SystemExit(f"On the CPU the answer is {expected!r}.")


if __name__ == "__main__":
    main()
