import importlib
import sys
import warnings

import accelerate
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.state import AcceleratorState
from helpers import TYPE
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers import BatchEncoding, PreTrainedTokenizerFast

from torchferry import compat, sim
from torchferry.sim._testing import busy

pytestmark = pytest.mark.integrations

DEVICE = torch.device(TYPE, 0)
PLACES = [
    ("accelerate.utils", "send_to_device", compat.send_to_device),
    ("accelerate.hooks", "send_to_device", compat.send_to_device),
    ("accelerate.data_loader", "send_to_device", compat.send_to_device),
    ("lightning.fabric.wrappers", "move_data_to_device", compat.move_data_to_device),
    ("lightning.pytorch.core.hooks", "move_data_to_device", compat.move_data_to_device),
    ("lightning_fabric.wrappers", "move_data_to_device", compat.move_data_to_device),
    ("pytorch_lightning.core.hooks", "move_data_to_device", compat.move_data_to_device),
    ("torch.distributed.utils", "_recursive_to", compat.recursive_to),
    ("torch.nn.parallel.distributed", "_to_kwargs", compat.to_kwargs),
    ("torch.distributed.fsdp._runtime_utils", "_to_kwargs", compat.to_kwargs),
]


def held():
    return [getattr(importlib.import_module(module), name) for module, name, _ in PLACES]


@pytest.fixture(autouse=True)
def uninstall():
    yield
    compat.uninstall()


def test_install_reaches_every_module_and_uninstall_undoes_it():
    originals = held()
    compat.install()
    compat.install()
    assert held() == [drop_in for _, _, drop_in in PLACES]
    compat.uninstall()
    compat.uninstall()
    assert held() == originals


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("source", ["accelerate.utils", "torchferry.compat"])
def test_uninstall_leaves_a_drop_in_only_where_it_was_before_install(tmp_path, monkeypatch, source, early):
    expected = importlib.import_module(source if early else "accelerate.utils").send_to_device
    (tmp_path / "users_module.py").write_text(f"from {source} import send_to_device\n")
    monkeypatch.syspath_prepend(tmp_path)
    if early:
        importlib.import_module("users_module")
    compat.install()
    module = importlib.import_module("users_module")
    try:
        assert module.send_to_device is compat.send_to_device
        compat.uninstall()
        assert module.send_to_device is expected
    finally:
        del sys.modules["users_module"]


def test_an_unknown_version_is_reported_and_replaced(monkeypatch):
    monkeypatch.setattr(accelerate, "__version__", "9.1.0")
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error", UserWarning)
        compat.install()
    assert not any(function.__module__.startswith("torchferry") for function in held())
    with pytest.warns(UserWarning, match="does not know accelerate version 9.1.0"):
        compat.install()
    assert accelerate.hooks.send_to_device is compat.send_to_device


def test_an_unknown_signature_is_reported_and_left_alone(monkeypatch):
    def changed(tensor, device, non_blocking=True, skip_keys=None):
        return tensor

    monkeypatch.setattr(accelerate.utils.operations, "send_to_device", changed)
    with pytest.warns(UserWarning, match=r"leaves accelerate.*its signature is \(tensor, device, non_blocking=True"):
        compat.install()
    assert accelerate.utils.operations.send_to_device is changed
    assert torch.distributed.utils._to_kwargs is compat.to_kwargs


def test_the_libraries_are_optional(run_python):
    program = """if True:
        import sys, warnings, torch, torchferry as ferry
        libraries = ["accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers"]
        assert ferry.compat.send_to_device([torch.ones(1)], "meta")[0].is_meta
        assert not set(libraries) & set(sys.modules)
        sys.modules.update(dict.fromkeys(libraries))
        warnings.filterwarnings("error", ".*torchferry leaves")
        ferry.compat.install()
        assert torch.nn.parallel.distributed._to_kwargs is ferry.compat.to_kwargs
        try:
            ferry.lightning
        except ImportError as error:
            print(error)
    """
    assert "pip install lightning" in run_python("-c", program)


def test_install_imports_no_library_and_reaches_those_that_are_imported_later(run_python):
    program = """if True:
        import sys, warnings, torchferry as ferry
        warnings.filterwarnings("error", "torchferry")
        hooks = list(sys.meta_path)
        ferry.compat.install(prefetch=2)
        assert not {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"} & set(sys.modules)
        import accelerate.data_loader as loaders, lightning.pytorch.core.hooks as steps
        assert steps.move_data_to_device is ferry.compat.move_data_to_device
        assert loaders.send_to_device is ferry.compat.send_to_device
        assert "pytorch_lightning" not in sys.modules and "torchferry" not in repr(loaders.__loader__)
        from lightning_utilities.core import rank_zero
        logger, fed = rank_zero.log, loaders.DataLoaderShard.__iter__
        ferry.lightning.Prefetch()
        assert rank_zero.log is logger
        ferry.compat.uninstall()
        assert loaders.DataLoaderShard.__iter__ is fed.__wrapped__
        assert not [hook for hook in sys.meta_path if hook not in hooks and "torchferry" in repr(hook)]
        print(loaders.send_to_device.__module__, steps.move_data_to_device.__module__)
    """
    assert run_python("-c", program) == "accelerate.utils.operations lightning.fabric.utilities.apply_func\n"


def train_with_accelerate():
    words = ["[PAD]", "the", "ferry", "crosses", "a", "wide", "river"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[PAD]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")

    def collate(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([len(text) % 2 for text in texts])
        return batch

    torch.manual_seed(0)
    texts = [" ".join(words[1 + index % 3 : 4 + index % 4]) for index in range(22)]
    model = torch.nn.Embedding(len(words), 2)
    accelerator = accelerate.Accelerator()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(texts, 4, shuffle=True, collate_fn=collate)
    )
    losses, before = [], sim.counters()["h2d"]
    for batch in loader:
        assert isinstance(batch, BatchEncoding)
        assert batch.input_ids.device == DEVICE
        assert batch.word_ids(0)[0] == 0
        logits = (model(batch.input_ids) * batch.attention_mask.unsqueeze(-1)).sum(1)
        loss = torch.nn.functional.cross_entropy(logits, batch.labels)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    AcceleratorState._reset_state(reset_partial_state=True)
    return losses, sim.counters()["h2d"] - before


def test_an_accelerate_loop_gives_the_same_numbers_with_one_copy_a_batch():
    expected, their_copies = train_with_accelerate()
    compat.install()
    losses, copies = train_with_accelerate()
    assert losses == expected
    assert copies == len(losses)
    assert their_copies >= 3 * copies


@pytest.mark.usefixtures("installed")
def test_an_accelerate_hook_does_not_wait_for_compute():
    hook = AlignDevicesHook(execution_device=DEVICE)
    hook.pre_forward(None, torch.ones(2))
    with busy(DEVICE):
        (x,), kwargs = hook.pre_forward(None, torch.ones(2), mask=torch.zeros(2))
    assert (x.device, kwargs["mask"].device, x.tolist()) == (DEVICE, DEVICE, [1, 1])


@pytest.mark.usefixtures("installed")
def test_what_compiled_without_a_graph_break_still_does():
    model = add_hook_to_module(torch.nn.Linear(2, 2), AlignDevicesHook(execution_device=DEVICE))
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(2)), model(torch.ones(2)))
