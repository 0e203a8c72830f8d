"""Fine-tunes a small pretrained encoder with transformers' Trainer. One line adds prefetching.

It learns whether a review is favourable, and is tested on adjectives that it was not trained on. Without a GPU it runs
on the simulator. It needs `pip install transformers accelerate`, and downloads a model of 90 MB.
"""

import argparse
import itertools
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import torchferry as ferry

THINGS = ["film", "meal", "hotel", "concert", "crossing", "book"]
FORMS = ["The {thing} was {adjective}.", "What a truly {adjective} {thing}!"]
TRAINING = (["awful", "dull", "terrible", "poor", "bad", "nasty"], ["great", "lovely", "superb", "fine", "good", "fun"])
HELD_OUT = (["dreadful", "boring", "horrible"], ["wonderful", "excellent", "delightful"])


def reviews(adjectives_by_label: Sequence[list[str]], tokenizer: Any) -> list[dict[str, Any]]:
    return [
        {**tokenizer(form.format(thing=thing, adjective=adjective)), "label": label}
        for label, adjectives in enumerate(adjectives_by_label)
        for adjective, thing, form in itertools.product(adjectives, THINGS, FORMS)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    if not torch.accelerator.is_available():
        ferry.sim.enable()
        os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
        os.environ["USE_HUB_KERNELS"] = "0"  # the hub has none for this device

    ferry.compat.install(prefetch=2)  # the one line

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=16, num_train_epochs=options.epochs, save_strategy="no", report_to=[]
        )
        training = reviews(TRAINING, tokenizer)
        trainer = transformers.Trainer(model, arguments, train_dataset=training, processing_class=tokenizer)
        trainer.train()
        copies = ferry.stats().copies / trainer.state.global_step
        tested = trainer.predict(reviews(HELD_OUT, tokenizer))

    accuracy = (tested.predictions.argmax(1) == tested.label_ids).mean()
    print(f"On {model.device}: {copies:.1f} copies per batch, accuracy {accuracy:.0%} on held-out adjectives")


if __name__ == "__main__":
    main()
