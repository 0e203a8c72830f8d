"""`install(prefetch=...)` changes no result of transformers' Trainer, or of accelerate on two ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import torchferry as ferry

pytestmark = pytest.mark.frameworks

HERE = Path(__file__).parent
WORDS = ["[PAD]", "[MASK]", "the", "ferry", "crosses", "a", "wide", "river"]
SENTENCES = [{"input_ids": [2 + (row * place) % 6 for place in range(4 + row % 3)]} for row in range(37)]


def tiny_tokenizer():
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[PAD]"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", mask_token="[MASK]")


def tiny_config():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.BertConfig(vocab_size=len(WORDS), **sizes)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SENTENCES)


def train_and_resume(folder, data, workers):
    """The collator draws its masks from the global generator, and evaluation interrupts each epoch."""

    def trainer():
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            max_steps=6,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            learning_rate=0.01,
            dataloader_num_workers=workers,
            report_to=[],
            disable_tqdm=True,
        )
        transformers.set_seed(0)
        collator = transformers.DataCollatorForLanguageModeling(tiny_tokenizer(), mlm_probability=0.6)
        return transformers.Trainer(
            transformers.BertForMaskedLM(tiny_config()), arguments, collator, data, SENTENCES[:9]
        )

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint=folder / "checkpoint-2")
    assert whole.model.device.type == "sim"
    return whole.model.state_dict(), resumed.model.state_dict(), whole.predict(SENTENCES).predictions


@pytest.mark.parametrize(("data", "workers"), [(SENTENCES, 0), (SENTENCES, 1), (Stream(), 0)], ids=["0", "1", "stream"])
def test_a_trainer_learns_resumes_and_predicts_exactly_the_same(tmp_path, monkeypatch, data, workers):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "sim:0")
    plain = train_and_resume(tmp_path / "plain", data, workers)
    ferry.compat.install(prefetch=3)
    try:
        prefetched = train_and_resume(tmp_path / "prefetched", data, workers)
    finally:
        ferry.compat.uninstall()
    torch.testing.assert_close(prefetched, plain, rtol=0, atol=0)


def run_python(*arguments):
    finished = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=280, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_two_ranks_see_the_same_batches_steps_and_metrics(tmp_path):
    run_python(HERE / "programs" / "two_ranks.py", tmp_path)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for report in reports:
        assert report["prefetched"] == report["plain"]
        first_epoch = report["prefetched"][0][0]
        assert sorted(row for _, gathered, _ in first_epoch for row in gathered) == list(range(29))
    assert reports[0]["plain"] != reports[1]["plain"]


def test_ddp_trains_through_streamed_weights():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert run_python(*launch, HERE / "programs" / "offloaded_ranks.py").count("agrees") == 2


def test_the_example_runs_on_a_model_from_a_folder(tmp_path):
    transformers.BertModel(tiny_config()).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    printed = run_python(HERE.parents[2] / "examples" / "trainer_prefetch.py", "--model", tmp_path, "--epochs", "1")
    assert "accuracy" in printed and "1.0 copies per batch" in printed
