"""A checkpoint gives what the model's own `load_state_dict` gives, in whatever form people save it."""

import collections
import copy
import fcntl
import json
import os
import random
import signal
import warnings

import pytest
import torch
from offload_models import BLOCK, DEVICE, WIDTH, Layer, Stack, assert_agree, on_meta, sample, stored_by_name
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torchferry as ferry
from torchferry._offload.checkpoint.formats import contents_of_file

safetensors = pytest.importorskip("safetensors.torch")


class Shifted(Layer):
    def __init__(self):
        super().__init__()
        self.shift = {"by": torch.rand(1), "times": [random.random()]}

    def get_extra_state(self):
        return self.shift

    def set_extra_state(self, state):
        self.shift = state

    def forward(self, x):
        return super().forward(x) + self.shift["by"].item() * self.shift["times"][0]


class SavesHalves(Layer):
    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(lambda *given: self.split(*given))
        self.register_load_state_dict_pre_hook(self.join)
        self.register_load_state_dict_post_hook(lambda module, _: setattr(module, "gain", module.linear.bias.max()))

    @staticmethod
    def split(module, state, prefix, metadata):
        state[f"{prefix}top"], state[f"{prefix}bottom"] = state.pop(f"{prefix}linear.weight").chunk(2)

    @staticmethod
    def join(module, state, prefix, *_):
        state[f"{prefix}linear.weight"] = torch.cat([state.pop(f"{prefix}top"), state.pop(f"{prefix}bottom")])

    def forward(self, x):
        return super().forward(x) * self.gain.item()


class Versioned(Layer):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata.get("version") != 2:
            state[f"{prefix}linear.bias"] = -state[f"{prefix}linear.bias"]
        super()._load_from_state_dict(state, prefix, metadata, *others)


class Grows(Layer):
    def __init__(self, size=0):
        super().__init__()
        self.register_buffer("seen", torch.rand(size, device="cpu"))

    def _load_from_state_dict(self, state, prefix, *others):
        self.seen.resize_(state[f"{prefix}seen"].shape)
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, x):
        return super().forward(x) + self.seen.sum()


class Counts(Shifted):
    def __init__(self):
        super().__init__()
        self.shift = collections.Counter(by=torch.rand(1), times=[2])


class Sparse(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.rand(WIDTH, device="cpu").round().to_sparse())

    def forward(self, x):
        return super().forward(x) * self.mask.cpu().to_dense().to(x.device)


class AddsAChild(Layer):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(lambda own, _: setattr(own, "linear", copy.deepcopy(own.linear)))


def normed(apply):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return apply(nn.Linear(WIDTH, WIDTH))


# How a layer is built for saving, and for loading.
LAYERS = {
    "extra state": (Shifted, Shifted),
    "a counter": (Counts, Counts),
    "a sparse buffer": (Sparse, Sparse),
    "a replaced child": (Layer, AddsAChild),
    "hooks": (SavesHalves, SavesHalves),
    "a version": (Versioned, Versioned),
    "a buffer that grows": (lambda: Grows(5), Grows),
    "a wrapper": (Layer, lambda: checkpoint_wrapper(Layer())),
    "older names": (lambda: normed(nn.utils.weight_norm), lambda: normed(nn.utils.parametrizations.weight_norm)),
}


def loaded(checkpoint, layer=Layer):
    return ferry.offload(on_meta(lambda: Stack(layer=layer)), DEVICE, budget=3 * BLOCK, checkpoint=checkpoint)


@pytest.mark.filterwarnings("error:The (model has no place|checkpoint lacks)")
@pytest.mark.parametrize("kind", LAYERS)
def test_the_models_own_loading_decides(tmp_path, kind):
    saving, loading = LAYERS[kind]
    torch.save(Stack(layer=saving).state_dict(), tmp_path / "weights.pt")
    reference = Stack(layer=loading)
    reference.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert_agree(loaded(tmp_path / "weights.pt", loading), reference)


@pytest.mark.parametrize("hooked", [[0], [1], [0, 1]])
def test_a_hook_that_changes_a_tied_weight_changes_it_under_every_name(hooked):
    def double(module, _):
        module.linear.weight.data.mul_(2)

    def build():
        model = Stack(2)
        model.layers[1].linear.weight = model.layers[0].linear.weight
        for index in hooked:
            model.layers[index].register_load_state_dict_post_hook(double)
        return model

    state, reference = build().state_dict(), build()
    reference.load_state_dict(state)
    assert_agree(ferry.offload(on_meta(build), DEVICE, budget=2 * BLOCK, checkpoint=state), reference)


def test_a_child_that_a_hook_replaces_is_back_after_an_error():
    model = Stack(layer=AddsAChild)
    child = model.layers[0].linear
    with pytest.raises(ValueError, match="does not fit"):
        ferry.offload(model, DEVICE, checkpoint=Stack().state_dict() | {"layers.7.linear.bias": torch.zeros(1)})
    assert model.layers[0].linear is child


def test_a_models_own_load_state_dict_need_not_take_strict():
    class Plain(Stack):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    reference = Stack()
    assert_agree(ferry.offload(on_meta(Plain), DEVICE, checkpoint=reference.state_dict()), reference)


def test_a_key_in_two_shards_gets_a_warning(tmp_path):
    reference = Stack()
    state, first = reference.state_dict(), "layers.0.linear.bias"
    safetensors.save_file({first: state[first]}, tmp_path / "a.safetensors")
    safetensors.save_file(state | {first: state[first] + 1}, tmp_path / "b.safetensors")
    index = {"weight_map": dict.fromkeys(state, "b.safetensors") | {first: "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.warns(UserWarning, match="Several shards"):
        assert_agree(loaded(tmp_path), reference)


def test_extra_state_returns_with_the_weights_and_after_an_error():
    model, state = Stack(layer=Shifted), Stack(layer=Shifted).state_dict()
    reference = copy.deepcopy(model)
    with pytest.raises(ValueError, match="budget"):
        ferry.offload(model, DEVICE, budget=1, checkpoint=state)
    with pytest.raises(ValueError, match=r"layers.7.linear.bias"):
        ferry.offload(model, DEVICE, checkpoint=state | {"layers.7.linear.bias": torch.zeros(1)})
    assert_agree(model, reference)
    ferry.offload(model, DEVICE, budget=3 * BLOCK, checkpoint=state)
    assert_agree(ferry.restore(ferry.offload(model, DEVICE, budget=4 * BLOCK)), reference)


def test_an_integer_buffer_may_be_saved_as_floats():
    state = {name: one.float() + 2 for name, one in nn.BatchNorm1d(4).state_dict().items()}
    assert ferry.offload(nn.BatchNorm1d(4), DEVICE, checkpoint=state).num_batches_tracked.item() == 2


def prefixed(prefix, state):
    return {prefix + name: one for name, one in state.items()}


@pytest.mark.parametrize(
    "pack",
    [
        lambda state: {"epoch": 3, "state_dict": state, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
        lambda state: {"model_state_dict": prefixed("module.", state), "best": state},
        lambda state: {"run": {"model": prefixed("module._orig_mod.", state)}},
        lambda state: {"state_dict": prefixed("net.", state)},
        lambda state: prefixed("model.module.", {name: one.double() for name, one in state.items()}),
        lambda state: {"state_dict": prefixed("model.diffusion_model.", state)},
        lambda state: {name.replace(".linear", "._orig_mod.linear"): one for name, one in state.items()},
    ],
)
def test_the_weights_are_found_beside_other_things_and_under_a_prefix(tmp_path, pack):
    reference = Stack()
    torch.save(pack(reference.state_dict()), tmp_path / "LAST.PT")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(one.ranges for one in stored_by_name(on_meta(Stack), tmp_path).values())
    assert_agree(loaded(tmp_path), reference)


@pytest.mark.parametrize(
    ("pack", "choices"),
    [
        (lambda one, other: {"model": one, "ema": other}, r"\['model'\], and \['ema'\]"),
        (lambda one, other: prefixed("model.", one) | prefixed("ema.", other), "prefix 'model.'.*prefix 'ema.'"),
    ],
)
def test_two_sets_of_weights_are_both_named(tmp_path, pack, choices):
    torch.save(pack(Stack().state_dict(), Stack().state_dict()), tmp_path / "last.pt")
    with pytest.raises(ValueError, match=choices):
        loaded(tmp_path / "last.pt")


def test_a_nested_state_dict_that_lacks_a_tensor_says_which():
    state = {name: one for name, one in Stack().state_dict().items() if name != "layers.2.linear.bias"}
    with pytest.raises(ValueError, match=r"no tensor 'layers.2.linear.bias' \['model'\]"):
        loaded({"model": state})


def test_two_files_in_a_folder_are_both_named(tmp_path):
    torch.save(Stack().state_dict(), tmp_path / "pytorch_model.bin")
    safetensors.save_file(Stack().state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match=r"both pytorch_model.bin and weights.safetensors"):
        loaded(tmp_path)


def test_a_file_needs_no_checksums(tmp_path):
    reference = Stack()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(reference.state_dict(), tmp_path / "weights.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_agree(loaded(tmp_path / "weights.pt"), reference)


def test_pairs_of_four_bit_floats_are_read(tmp_path):
    codes = torch.randint(256, (3, 5), dtype=torch.uint8)
    safetensors.save_file({"codes": codes.view(torch.float4_e2m1fn_x2)}, tmp_path / "file")
    assert torch.equal(contents_of_file(tmp_path / "file").recipe("codes").evaluate().view(torch.uint8), codes)


def test_a_lease_on_the_file_is_waited_for(tmp_path):
    reference = Stack()
    torch.save(reference.state_dict(), tmp_path / "weights.pt")
    with open(tmp_path / "weights.pt", "r+b") as held:
        earlier = signal.signal(signal.SIGIO, lambda *_: fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_UNLCK))
        try:
            try:
                fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            except OSError:
                pytest.skip("this file system has no leases")
            assert_agree(loaded(tmp_path / "weights.pt"), reference)
        finally:
            signal.signal(signal.SIGIO, earlier)


def write_header(path, shape):
    header = json.dumps({"weight": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.index.json", lambda path: (path.touch(), os.truncate(path, 1 << 34)), "exceeds 100,000,000 bytes"),
        ("b.index.JSON", os.mkfifo, "not a regular file"),
        ("c.safetensors", lambda path: write_header(path, [2**62] * 9999), "at most 64 sizes"),
    ],
)
def test_a_file_past_a_limit_is_refused_by_name(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        loaded(tmp_path / name)


def damaged(content, rng):
    """Most changes go to the listing of the tensors, which is at the start of one format and both ends of the other."""
    content = bytearray(content)
    place = rng.choice([rng.randrange(min(len(content), 700)), -1 - rng.randrange(400), rng.randrange(len(content))])
    kind = rng.randrange(5)
    if kind == 0:
        del content[place:]
    elif kind == 1:
        content.insert(place, rng.randrange(256))
    else:
        content[place] = rng.choice([content[place] ^ 1 << rng.randrange(8), *b"0189 ,-.e"])
    return content


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "load"),
    [(safetensors.save_file, safetensors.load_file), (torch.save, lambda path: torch.load(path, "cpu"))],
    ids=["safe", "torch"],
)
def test_a_damaged_file_is_read_as_its_formats_reader_reads_it_or_is_refused(tmp_path, save, load):
    def build():
        return nn.Sequential(nn.Linear(10, 12), nn.BatchNorm1d(12), nn.Linear(12, 10).half())

    path, outcomes = tmp_path / "weights", set()
    save(build().state_dict(), path)
    content = path.read_bytes()
    for seed in range(int(os.environ.get("FERRY_DAMAGED_FILES", "200"))):
        path.write_bytes(damaged(content, random.Random(seed)))
        try:
            got = {name: one.read() for name, one in stored_by_name(build(), path).items()}
        except ValueError as error:
            assert str(path) in str(error) or "checkpoint" in str(error), seed
            outcomes.add("refused")
            continue
        reference = build()
        reference.load_state_dict(load(path), strict=False)
        for name, values in got.items():
            assert torch.equal(
                values.view(-1).view(torch.uint8), reference.state_dict()[name].view(-1).view(torch.uint8)
            ), seed
        outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_a_compiled_model_takes_a_plain_checkpoint():
    reference = Stack()
    model = torch.compile(on_meta(Stack), backend="eager")
    ferry.offload(model, DEVICE, checkpoint=reference.state_dict())
    x = sample()
    torch.testing.assert_close(model._orig_mod(x).cpu(), reference(x))


def test_parts_of_a_key_that_is_tied_in_its_file_are_not_tied(tmp_path):
    def split(module, state, prefix, *_):
        if prefix + "weight" in state:
            state[prefix + "0.weight"], state[prefix + "1.weight"] = state.pop(prefix + "weight").chunk(2)

    fused = nn.Linear(16, 32, bias=False)
    safetensors.save_model(nn.Sequential(fused, fused), tmp_path / "tied.safetensors")
    halves = nn.Sequential(*(nn.Linear(16, 16, bias=False, device="meta") for _ in range(2)))
    halves.register_load_state_dict_pre_hook(split)
    ferry.offload(nn.Sequential(halves, halves), DEVICE, checkpoint=tmp_path / "tied.safetensors")
    assert torch.equal(torch.cat([half.weight.cpu() for half in halves]), fused.weight)


def test_a_hook_that_changes_every_parameter_does_not_hide_a_missing_one():
    def clamp(module, _):
        for parameter in module.parameters():
            parameter.data.clamp_(-1, 1)

    state, model = Stack().state_dict(), on_meta(Stack)
    del state["layers.1.linear.weight"]
    model.register_load_state_dict_post_hook(clamp)
    with pytest.raises(ValueError, match=r"no tensor 'layers\.1\.linear\.weight'"):
        ferry.offload(model, DEVICE, checkpoint=state)


def test_a_hooks_write_to_an_unsaved_buffer_counts_once(tmp_path):
    def halve(module, _):
        module.gain.div_(2)

    torch.save({"state_dict": Stack().state_dict()}, tmp_path / "nested.pt")
    model = Stack()
    model.register_buffer("gain", torch.ones(4), persistent=False)
    model.register_load_state_dict_post_hook(halve)
    assert ferry.offload(model, DEVICE, checkpoint=tmp_path / "nested.pt").gain.tolist() == [0.5] * 4
    assert ferry.restore(model).gain.tolist() == [1] * 4
