import gc
import json
import threading
import weakref
from collections.abc import Mapping

import pytest
import torch
from offload_models import BLOCK, DEVICE, WIDTH, Stack, assert_agree, on_meta, sample
from torch import nn

import torchferry as ferry

save_file = pytest.importorskip("safetensors.torch").save_file

INDEX = "model.safetensors.index.json"


class Lazy(Mapping):
    """Makes each tensor when it is asked for, and knows how many bytes of them are alive."""

    def __init__(self, model):
        self.state = model.state_dict()
        self.alive = self.most_alive = 0
        self.on_read = lambda name: None

    def __getitem__(self, name):
        self.on_read(name)
        tensor = self.state[name].clone()
        self._count(tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), self._count, -tensor.nbytes)
        return tensor

    def _count(self, change):
        self.alive += change
        self.most_alive = max(self.most_alive, self.alive)

    def __iter__(self):
        return iter(self.state)

    def __len__(self):
        return len(self.state)


@pytest.fixture
def reference():
    return Stack()


@pytest.fixture
def folder(tmp_path, reference):
    state = reference.state_dict()
    files = {name: f"part-{index // 6}.safetensors" for index, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return tmp_path


def from_checkpoint(checkpoint, slots=2, device=DEVICE):
    return ferry.offload(on_meta(Stack), device, budget=slots * BLOCK, checkpoint=checkpoint)


@pytest.mark.parametrize(("slots", "device"), [(1, DEVICE), (4, DEVICE), (8, DEVICE), (2, "cpu")])
def test_a_sharded_folder_streams(folder, reference, slots, device):
    model = from_checkpoint(folder, slots, device)
    assert_agree(model, reference)
    assert_agree(model, reference, order=[7, 2, 2, 0])
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False, rtol=0, atol=0)
    assert all(weight.is_meta and weight.requires_grad for weight in ferry.restore(model).parameters())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_is_read(folder, reference, encoding):
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding=encoding)
    assert_agree(from_checkpoint(str(folder / INDEX)), reference)


def test_a_single_file_is_cast_and_gives_the_buffers(tmp_path):
    def build():
        return nn.Sequential(*Stack().layers, nn.BatchNorm1d(WIDTH)).eval()

    reference = build().half().float()
    reference[8].running_mean.fill_(0.25)
    state = {name: value.half() if value.ndim else value for name, value in reference.state_dict().items()}
    save_file(state, tmp_path / "weights.safetensors")
    for checkpoint in (tmp_path, tmp_path / "weights.safetensors"):
        model = ferry.offload(build(), DEVICE, budget=3 * BLOCK, checkpoint=checkpoint)
        assert_agree(model, reference)
        assert not ferry.restore(model)[8].running_mean.any()


def test_the_layout_of_a_weight_is_the_models_and_not_the_checkpoints(reference):
    state = {name: value.t().contiguous().t() for name, value in reference.state_dict().items()}
    assert_agree(from_checkpoint(state, 4), reference)


def test_real_parameters_beside_those_on_meta_keep_their_values(reference):
    model, state = on_meta(Stack), reference.state_dict()
    model.layers[3], reference.layers[3] = Stack(1).layers[0], Stack(1).layers[0]
    model.layers[3].load_state_dict(reference.layers[3].state_dict())
    assert_agree(ferry.offload(model, DEVICE, budget=2 * BLOCK, checkpoint=state), reference)


def test_a_lazy_mapping_is_read_ahead_and_never_held_whole(reference):
    checkpoint, next_is_read = Lazy(reference), threading.Event()
    model = from_checkpoint(checkpoint)
    checkpoint.on_read = lambda name: name.startswith("layers.4.") and next_is_read.set()
    seen = []
    model.layers[3].linear.register_forward_hook(lambda *_: seen.append(next_is_read.wait(10)))
    assert_agree(model, reference)
    assert seen == [True, True]
    assert checkpoint.most_alive <= 2 * BLOCK


@pytest.mark.parametrize("end", ["restore", "drop", "write"])
def test_whatever_changes_the_store_waits_for_the_reader(reference, end):
    checkpoint, reading, finished = Lazy(reference), threading.Event(), threading.Event()
    models = [on_meta(Stack)]
    models[0].layers[5] = Stack(1).layers[0]
    ferry.offload(models[0], DEVICE, budget=2 * BLOCK, checkpoint=checkpoint)

    def read_slowly(name):
        if name == "layers.1.linear.bias":
            reading.set()
            threading.Event().wait(0.2)
            finished.set()

    checkpoint.on_read = read_slowly
    models[0].layers[0](sample())
    assert reading.wait(10)
    if end == "restore":
        ferry.restore(models[0])
    elif end == "write":
        models[0].layers[5].linear.bias.copy_(torch.zeros(WIDTH))
    else:
        models.clear()
        gc.collect()
    assert finished.is_set()


def test_a_failed_read_names_the_tensor_and_the_next_forward_is_right(reference):
    checkpoint = Lazy(reference)
    model = from_checkpoint(checkpoint)

    def fail(name):
        if name.startswith("layers.4."):
            raise OSError("the disk is gone")

    checkpoint.on_read = fail
    with pytest.raises(OSError, match=r"'layers.4.linear.weight'.*the disk is gone"):
        model(sample())
    checkpoint.on_read = lambda name: None
    assert_agree(model, reference)


def test_weights_on_disk_cannot_be_changed(folder, reference):
    model = from_checkpoint(folder, 4)
    for change in (lambda: model.load_state_dict(Stack().state_dict()), model.layers[0].linear.weight.zero_):
        with pytest.raises(RuntimeError, match=r"'layers.0.linear.weight' streams from a checkpoint"):
            change()
    model.state_dict()["layers.0.linear.weight"].zero_()
    assert_agree(model, reference)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-10])


def test_a_file_that_changes_later_is_an_error(folder):
    model = from_checkpoint(folder)
    truncate(folder / "part-1.safetensors")
    with pytest.raises(ValueError, match=r"part-1.safetensors has changed"):
        model(sample())


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda folder: (folder / "part-1.safetensors").unlink(), FileNotFoundError, "layers.3.linear.weight.*part-1"),
        (lambda folder: truncate(folder / "part-2.safetensors"), ValueError, "layers.6.linear.weight.*truncated"),
        (lambda folder: save_file({}, folder / "part-0.safetensors"), ValueError, "layers.0.linear.weight.*part-0"),
        (lambda folder: truncate(folder / INDEX), ValueError, "not valid JSON"),
        (lambda folder: (folder / INDEX).write_text("[]"), ValueError, "weight_map"),
        (lambda folder: (folder / INDEX).unlink(), ValueError, "no index"),
        (lambda folder: folder.rename(f"{folder}-moved"), FileNotFoundError, "does not exist"),
    ],
)
def test_a_damaged_folder_is_named_and_the_model_left_usable(folder, reference, damage, error, message):
    model = on_meta(Stack)
    damage(folder)
    with pytest.raises(error, match=message):
        ferry.offload(model, DEVICE, budget=2 * BLOCK, checkpoint=folder)
    assert_agree(ferry.offload(model, DEVICE, budget=2 * BLOCK, checkpoint=reference.state_dict()), reference)


@pytest.mark.parametrize("value", [None, torch.zeros(3), torch.zeros(WIDTH, dtype=torch.int32), [0.0] * WIDTH])
def test_a_mismatched_tensor_is_named(reference, value):
    state = {**reference.state_dict(), "layers.5.linear.bias": value}
    with pytest.raises((TypeError, ValueError), match=r"'layers.5.linear.bias'"):
        from_checkpoint({name: tensor for name, tensor in state.items() if tensor is not None})


def test_what_is_on_meta_needs_values():
    with pytest.raises(ValueError, match=r"'layers.0.linear.weight' is on meta"):
        from_checkpoint(None)
    with pytest.raises(ValueError, match="buffer 'running_mean' is on meta"):
        ferry.offload(nn.BatchNorm1d(4, device="meta"), DEVICE, checkpoint=dict(nn.BatchNorm1d(4).named_parameters()))
