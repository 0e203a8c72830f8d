import copy
import gc
import json
import os
import sys
import threading
import warnings
import weakref
import zipfile
from collections.abc import Mapping

import pytest
import torch
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, assert_agree, on_meta, sample, stored_by_name
from torch import nn

import torchferry as ferry
from torchferry._support.memory import available_memory, host_memory_per_rank

safetensors = pytest.importorskip("safetensors.torch")
save_file = safetensors.save_file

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


@pytest.mark.parametrize(
    "end", ["restore", "drop", "write", "replace", "share", "stop sharing", "cast shared", "narrow"]
)
def test_whatever_changes_the_store_waits_for_the_reader(reference, end):
    checkpoint, reading, finished = Lazy(reference), threading.Event(), threading.Event()
    models = [on_meta(Stack)]
    models[0].layers[5] = Stack(1).layers[0]
    ferry.offload(models[0], DEVICE, budget=2 * BLOCK, checkpoint=checkpoint)

    on_host, zeros = models[0].layers[5].linear, torch.zeros(WIDTH, device=DEVICE)
    state = on_host.state_dict() if end in ("stop sharing", "cast shared") else {}
    if end == "narrow":
        on_host.bias.data = on_host.bias.double()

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
        on_host.bias.copy_(torch.zeros(WIDTH))
    elif end == "replace":
        on_host.bias.data = zeros
    elif end == "share":
        on_host.state_dict()
    elif end == "stop sharing":
        state.clear()
        models[0](sample(), order=[])
    elif end == "cast shared":
        on_host.double()
    elif end == "narrow":
        on_host.float()
    else:
        del on_host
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


@pytest.mark.parametrize("train", [False, True])
def test_a_failed_offload_leaves_none_of_the_checkpoints_values(reference, train):
    def fail_at_the_second_read(name):
        reads.append(name)
        if reads.count("layers.5.linear.bias") == 2:
            raise OSError("unreadable")

    model, checkpoint, reads = Stack().requires_grad_(False), Lazy(reference), []
    before, checkpoint.on_read = copy.deepcopy(model.state_dict()), fail_at_the_second_read
    with pytest.raises(OSError, match="unreadable"):
        ferry.offload(model, DEVICE, checkpoint=checkpoint, train=train)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("host_budget", [None, 3 * BLOCK])
def test_weights_on_disk_may_change_beyond_the_host_budget(folder, reference, host_budget):
    model = ferry.offload(on_meta(Stack), DEVICE, budget=4 * BLOCK, host_budget=host_budget, checkpoint=folder)
    before, other = {path: path.read_bytes() for path in folder.iterdir()}, Stack().state_dict()
    for one in (model, reference):
        one.load_state_dict(other)
        for layer in one.layers:
            layer.linear.weight.data += 0.01
    assert_agree(model, reference)
    assert "0.00 MiB on disk" not in repr(model)
    for slots in (2, 9, 3):
        assert_agree(ferry.offload(model, DEVICE, budget=slots * BLOCK), reference)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_change_that_finds_no_temporary_folder_keeps_the_weight(folder, reference, monkeypatch):
    model = from_checkpoint(folder)
    monkeypatch.setenv("TMPDIR", str(folder / "absent"))
    with pytest.raises(RuntimeError, match="Raise host_budget, or set TMPDIR"):
        model.layers[0].linear.weight.zero_()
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
    with pytest.raises((TypeError, ValueError), match=r"layers.5.linear.bias"):
        from_checkpoint({name: tensor for name, tensor in state.items() if tensor is not None})


def test_what_is_on_meta_needs_values():
    with pytest.raises(ValueError, match=r"'layers.0.linear.weight' is on meta"):
        from_checkpoint(None)
    with pytest.raises(ValueError, match="buffer 'running_mean' is on meta"):
        ferry.offload(nn.BatchNorm1d(4, device="meta"), DEVICE, checkpoint=dict(nn.BatchNorm1d(4).named_parameters()))


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_file_that_another_replaces_is_still_read(tmp_path, reference, save):
    save(reference.state_dict(), tmp_path / "weights")
    model = from_checkpoint(tmp_path / "weights")
    save(Stack().state_dict(), tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "weights")
    assert_agree(model, reference)


def test_a_file_with_new_values_of_the_same_size_is_an_error(tmp_path, reference):
    path, other = tmp_path / "model.safetensors", tmp_path / "other"
    save_file(reference.state_dict(), path)
    save_file(Stack().state_dict(), other)
    os.utime(path, (0, 0))
    stored = stored_by_name(on_meta(Stack), path)["layers.2.linear.bias"]
    path.write_bytes(other.read_bytes())
    with pytest.raises(ValueError, match=r"'layers.2.linear.bias'.*model.safetensors has changed"):
        stored.read()


def test_a_file_larger_than_memory_opens(tmp_path):
    size = 1 << 40
    huge = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"huge": huge, "weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [size, size + 4]}})
    with open(tmp_path / "sparse.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.seek(size, os.SEEK_CUR)
        file.write(b"\x00\x00\x40\x40")
    with pytest.warns(UserWarning, match="'huge'"):
        assert stored_by_name(nn.Linear(1, 1, bias=False), tmp_path)["weight"].read().item() == 3
    (tmp_path / "sparse.safetensors").unlink()


@pytest.mark.parametrize(
    ("entry", "ignored"),
    [
        ("model.safetensors", "model.fp16.safetensors"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.non_ema.safetensors"),
        ("pytorch_model.bin", "model.fp16.safetensors"),
        ("pytorch_model.bin", "adapter_model.safetensors"),
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.non_ema.safetensors"),
        ("model.safetensors.index.fp16.json", "pytorch_model.fp16.bin"),
        ("pytorch_model.bin", "training_args.bin"),
        ("pytorch_model.bin.index.json", "pytorch_model.fp16.bin"),
    ],
)
def test_a_folder_is_read_by_the_file_that_its_library_prefers(tmp_path, reference, entry, ignored):
    state, save = reference.state_dict(), torch.save if ".bin" in entry else save_file
    (tmp_path / ignored).write_bytes(b"not this one")
    if entry.endswith(".json"):
        shards = {name: f"model-{index % 2}.{entry.split('.')[1]}" for index, name in enumerate(state)}
        for shard in set(shards.values()):
            save({name: state[name] for name in state if shards[name] == shard}, tmp_path / shard)
        (tmp_path / entry).write_text(json.dumps({"weight_map": shards}))
    else:
        save(state, tmp_path / entry)
    assert all(stored.ranges for stored in stored_by_name(on_meta(Stack), tmp_path).values())
    assert_agree(from_checkpoint(tmp_path), reference)


def test_views_in_a_file_from_torch_save_are_read_as_their_values(tmp_path, reference):
    state = reference.state_dict()
    state["layers.0.linear.weight"] = state["layers.0.linear.weight"].t().contiguous().t()
    state["layers.1.linear.bias"], state["layers.2.linear.bias"] = torch.stack(
        [state[f"layers.{i}.linear.bias"] for i in (1, 2)]
    )
    state["layers.3.linear.bias"] = state["layers.3.linear.bias"].repeat_interleave(2)[1::2]
    state["layers.4.linear.bias"] = nn.Parameter(state["layers.4.linear.bias"].double())
    torch.save(state | {"epoch": 3}, tmp_path / "last.pt")
    with pytest.warns(UserWarning, match="runs without them: 'epoch'"):
        assert_agree(from_checkpoint(tmp_path / "last.pt"), reference)


@pytest.mark.parametrize("form", ["legacy", "deflated"])
def test_a_file_without_plain_byte_ranges_is_held_in_memory_with_a_warning(tmp_path, reference, form):
    torch.save(reference.state_dict(), tmp_path / "legacy", _use_new_zipfile_serialization=form != "legacy")
    if form == "deflated":
        with (
            zipfile.ZipFile(tmp_path / "legacy") as old,
            zipfile.ZipFile(tmp_path / form, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
    elif torch.__version__ >= "2.16.0.dev":  # It loads this format only without weights_only.
        with pytest.raises(ValueError, match=r"format from before torch 1\.6. If you trust it"):
            from_checkpoint(tmp_path / form)
        return
    with pytest.warns(UserWarning, match="stays in host memory"):
        assert_agree(from_checkpoint(tmp_path / form), reference)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save(Stack(1), path), "weights_only"),
        (lambda path: torch.save([1], path), "holds a list"),
        (lambda path: (torch.save(Stack(1).state_dict(), path), truncate(path)), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(b"GGUF" + bytes(40)), "from_pretrained"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, write, message):
    write(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=f"pytorch_model.bin .*{message}"):
        from_checkpoint(tmp_path)


def embedding_and_head(tied):
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_a_tie_that_the_file_records_is_made(tmp_path):
    saved, tokens = embedding_and_head(tied=True), torch.arange(8)
    safetensors.save_model(saved, tmp_path / "weights")
    model = on_meta(lambda: embedding_and_head(tied=False))
    matched = stored_by_name(model, tmp_path / "weights")
    assert matched["0.weight"] is matched["1.weight"]
    assert_agree(ferry.offload(model, DEVICE, checkpoint=tmp_path / "weights"), saved, tokens)


def test_a_layer_that_was_duplicated_in_a_state_dict_is_no_tie(tmp_path, reference):
    state = reference.state_dict()
    torch.save(state | {"layers.2.linear.weight": state["layers.0.linear.weight"]}, tmp_path / "weights")
    model = ferry.offload(on_meta(Stack), DEVICE, checkpoint=tmp_path / "weights")
    model.layers[2].linear.weight.zero_()
    assert torch.equal(model.layers[0].linear.weight.cpu(), state["layers.0.linear.weight"])


def test_the_state_dict_of_a_model_beyond_host_memory_reads_nothing_yet(reference, monkeypatch):
    monkeypatch.setattr(sys.modules["torchferry._offload.attach.steps"], "total_memory", lambda: 3 * BLOCK)
    checkpoint = Lazy(reference)
    model = from_checkpoint(checkpoint)
    checkpoint.on_read = pytest.fail
    state = model.state_dict()
    checkpoint.on_read = lambda name: None
    torch.testing.assert_close({name: one.cpu() for name, one in state.items()}, dict(reference.state_dict()))


def test_a_tie_in_the_model_may_not_hide_another_tensor():
    model, state = on_meta(lambda: embedding_and_head(tied=True)), embedding_and_head(tied=False).state_dict()
    with pytest.raises(ValueError, match=r"ties '1.weight' to '0.weight', but the checkpoint has different values"):
        ferry.offload(model, DEVICE, checkpoint=state)
    matched = stored_by_name(model, state | {"1.weight": state["0.weight"].clone()})
    assert matched["0.weight"] is matched["1.weight"]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float8_e4m3fn, "layers.1.linear.weight_scale_inv"),
        (torch.float8_e5m2, "layers.1.linear.multiplier"),
        (torch.float8_e4m3fn, "scales.1"),
        (torch.int8, "layers.1.linear.SCB"),
        (torch.bfloat16, "layers.1.linear.weight_scale"),
    ],
)
def test_a_quantized_weight_is_refused_with_the_name_of_its_scale(reference, dtype, scale):
    state = reference.state_dict() | {scale: torch.ones(1)}
    state["layers.1.linear.weight"] = state["layers.1.linear.weight"].to(dtype)
    with pytest.raises(
        ValueError, match=f"'{scale}', without which 'layers.1.linear.weight' is wrong.*from_pretrained"
    ):
        from_checkpoint(state)


def test_float8_without_scales_is_cast_and_another_head_is_named(reference):
    state = reference.to(torch.float8_e4m3fn).state_dict() | {
        "head.weight": torch.ones(2),
        "logit_scale": torch.ones(1),
    }
    with pytest.warns(UserWarning, match="runs without them: 'head.weight', 'logit_scale'"):
        assert_agree(from_checkpoint(state), reference.float())


def test_a_bias_that_the_model_has_turned_off_is_refused_unless_it_is_zero():
    model, state = nn.Linear(4, 4, bias=False), nn.Linear(4, 4).state_dict()
    with pytest.raises(ValueError, match="has 'bias', but that Linear was built without a bias"):
        stored_by_name(model, state)
    with pytest.warns(UserWarning, match="'bias'"):
        assert stored_by_name(model, state | {"bias": torch.zeros(4)}).keys() == {"weight"}


def test_a_missing_buffer_is_refused_if_it_is_a_statistic_or_its_like_was_saved():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    state = model.state_dict()
    for layer in model[:2]:
        layer.register_buffer("mask", torch.ones(9, 9).tril())
    with pytest.warns(match="keep their values: '0.mask', '1.mask'"):
        stored_by_name(model, state)
    with pytest.raises(ValueError, match=r"'1.mask'.*persistent=False"):
        stored_by_name(model, state | {"0.mask": torch.ones(9, 9)})
    with pytest.raises(ValueError, match=r"'2.running_var'"):
        stored_by_name(model, {key: one for key, one in model.state_dict().items() if "var" not in key})


def test_a_part_that_keeps_its_parameters_keeps_its_buffers():
    model = nn.Sequential(nn.Linear(4, 4, device="meta"), nn.BatchNorm1d(4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert stored_by_name(model, nn.Sequential(nn.Linear(4, 4)).state_dict()).keys() == {"0.weight", "0.bias"}


def test_what_is_read_belongs_to_the_caller_and_does_not_keep_the_model(folder, reference):
    for checkpoint in (folder, reference.state_dict()):
        model = on_meta(Stack)
        stored, alive = stored_by_name(model, checkpoint)["layers.0.linear.bias"], weakref.ref(model)
        del model
        gc.collect()
        assert alive() is None
        stored.read().zero_()
        assert stored.read().any() and stored.read().equal(reference.layers[0].linear.bias)


@pytest.mark.parametrize(
    ("group", "files", "available"),
    [
        ("0::/", {"memory.max": "max", "memory.current": "5"}, 8192),
        (
            "0::/job/step",
            {"job/memory.max": "3000", "job/memory.current": "2000", "job/memory.stat": "active_file 600"},
            1600,
        ),
        ("0::/", {"memory.max": "max", "memory.high": "700", "memory.current": "200"}, 500),
        ("4:memory:/unseen", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "100"}, 800),
    ],
)
def test_the_available_memory_is_what_the_tightest_limit_leaves(tmp_path, group, files, available):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": group, "proc/meminfo": "MemAvailable: 8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == available


@pytest.mark.parametrize("masks", [0, 8])
def test_what_the_checkpoint_lacks_needs_no_host_budget(folder, reference, masks):
    model = on_meta(Stack)
    for layer in model.layers[:masks]:  # too large for the device
        layer.register_buffer("mask", torch.ones(WIDTH, WIDTH), persistent=False)
    if not masks:  # a new head
        model.layers.append(copy.deepcopy(reference.layers.append(Layer())[-1]))
    model.layers[0].register_buffer("positions", torch.arange(512).view(1, -1), persistent=False)
    assert_agree(ferry.offload(model, DEVICE, budget=int(2.6 * BLOCK), host_budget=0, checkpoint=folder), reference)


@pytest.mark.parametrize(
    ("variables", "share"),
    [
        ({}, 8192),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "8"}, 2048),
        ({"WORLD_SIZE": "2"}, 4096),
        ({"WORLD_SIZE": "512"}, 1024),
    ],
)
def test_the_ranks_on_a_machine_share_its_memory(monkeypatch, variables, share):
    monkeypatch.setattr("torchferry._support.memory.available_memory", lambda: 8192)
    for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert host_memory_per_rank() == share
