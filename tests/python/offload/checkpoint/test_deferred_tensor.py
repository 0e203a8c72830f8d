"""What a loader does to deferred tensors gives the values that it gives with real ones."""

import copy

import pytest
import torch
from torch import nn

from torchferry._offload.checkpoint import Stored
from torchferry._offload.checkpoint.deferred import defer
from torchferry._offload.checkpoint.formats import contents_of_file

save_file = pytest.importorskip("safetensors.torch").save_file


def written_through_a_view(a, b):
    earlier = a + 1
    a[1].mul_(b[0])
    return torch.stack([earlier, a])


def cast_as_a_module(a, b):
    module = nn.Linear(1, 1)
    module.weight = nn.Parameter(a)
    return module.half().weight.data


def with_new_data(a, b):
    a.data = torch.ones(3)
    return a


def reusing_its_results(a, b):
    for _ in range(60):
        a = a / a.norm() + b
    return a


def written_many_times(a, b):
    for _ in range(1500):
        a.add_(1)
    return a


def written_through_numpy(a, b):
    a[1].numpy()[:] *= 2
    return a


SAME_BYTES = {
    "untouched": lambda a, b: a[...].to("cpu").contiguous(),
    "split": lambda a, b: a.chunk(2)[1].clone(),
    "fused experts": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1),
    "fused columns": lambda a, b: torch.cat([a, b], dim=-1)[1:],
    "reinterpreted": lambda a, b: a.view(torch.int16)[2],
    "copied": lambda a, b: copy.deepcopy(a),
    "cast": cast_as_a_module,
}
OTHER_BYTES = {
    "transposed": lambda a, b: a.t(),
    "permuted": lambda a, b: a.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
    "columns": lambda a, b: a.chunk(3, dim=1)[1].contiguous(),
    "mixed dtypes": lambda a, b: torch.cat([a.half(), b]),
    "padded": lambda a, b: torch.cat([a, torch.ones(1, 6)]),
    "scaled": lambda a, b: a * b.amax() if a.abs().max().item() > 0 else a,
    "second result": lambda a, b: a.sort(dim=0)[1],
    "empty": lambda a, b: a[:0],
    "scalar": lambda a, b: a.t().contiguous()[2, 3],
    "written": written_through_a_view,
    "new data": with_new_data,
    "part of a cast": lambda a, b: a[1:].half()[1],
    "reused results": reusing_its_results,
    "written through NumPy": written_through_numpy,
    "a long chain": written_many_times,
}


@pytest.fixture
def tensors(tmp_path):
    real = {"a": torch.randn(4, 6), "b": torch.randn(4, 6)}
    save_file(real, tmp_path / "file")
    contents = contents_of_file(tmp_path / "file")
    return real, {key: defer(contents.recipe(key)) for key in real}


@pytest.mark.parametrize("name", SAME_BYTES | OTHER_BYTES)
def test_a_recipe_gives_what_the_operations_would(tensors, name):
    expected, deferred = ((SAME_BYTES | OTHER_BYTES)[name](**inputs) for inputs in tensors)
    stored = Stored(name, deferred.recipe, deferred.dtype)
    assert bool(stored.ranges) == (name in SAME_BYTES)
    for _ in range(2):
        values = stored.read()
        torch.testing.assert_close(values, expected, rtol=0, atol=0)
        assert values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
        values.zero_()


def test_reading_through_numpy_leaves_a_tensor_in_its_file(tensors):
    real, deferred = tensors
    assert deferred["a"].numpy().sum() == real["a"].numpy().sum()
    assert deferred["a"].recipe.ranges()


def test_many_parts_that_are_written_one_by_one_stay_in_their_file(tmp_path):
    real = {str(index): torch.randn(2) for index in range(1200)}
    save_file(real, tmp_path / "file")
    contents = contents_of_file(tmp_path / "file")
    fused = defer(contents.recipe("0")).new_zeros(len(real), 2)
    for index, key in enumerate(real):
        fused[index].copy_(defer(contents.recipe(key)))
    assert torch.equal(fused.recipe.evaluate(), torch.stack(list(real.values())))
    (tmp_path / "file").write_bytes(b"")
    with pytest.raises(ValueError, match="has changed"):
        fused.recipe.evaluate()


def test_random_values_are_drawn_once(tensors):
    real, deferred = tensors
    deferred["a"][0].normal_()
    first, second = (deferred["a"].recipe.evaluate() for _ in range(2))
    assert first.equal(second) and first[1:].equal(real["a"][1:]) and not first[0].equal(real["a"][0])
