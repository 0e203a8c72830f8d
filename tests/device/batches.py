"""Batches for each route through the engine, and checks of their values.

Every batch is drawn afresh, so memory that an earlier test has left behind cannot look right.
"""

import pytest
import torch

LARGE = 300_000  # floats: above the size up to which leaves share a copy


def _mixed():
    return [torch.rand(5, 4), torch.randint(1 << 40, (9,)), torch.rand(13) > 0.5, torch.rand(()).double()]


def _many():
    return [*_mixed(), *(torch.rand(8000 + index) for index in range(12))]


def _large():
    return [torch.rand(LARGE), torch.rand(2, LARGE)]


MAKERS = {
    "one": lambda: [torch.rand(64)],
    "few": _mixed,  # so small that it goes on the caller's stream
    "many": _many,
    "large": _large,
    "many-pinned": lambda: pinned(_many()),
    "large-pinned": lambda: pinned(_large()),
}

every_upload = pytest.mark.parametrize("kind", list(MAKERS))
every_size = pytest.mark.parametrize("kind", ["one", "many", "large"])
both_layouts = pytest.mark.parametrize("packed", [False, True], ids=["apart", "packed"])


def make(kind=None):
    """A list of CPU tensors. By default it has small and large ones."""
    return MAKERS[kind]() if kind else _many() + _large()


def pinned(tensors):
    return [tensor.pin_memory() for tensor in tensors]


def placed(tensors, device):
    return [tensor.to(device) for tensor in tensors]


def cloned(tensors):
    return [tensor.clone() for tensor in tensors]


def overwrite(tensors, sources):
    """Queue the copies, if either side is on a device."""
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source, non_blocking=True)


def assert_values(tensors, expected):
    """Reads device tensors on the current stream, and waits for nothing else."""
    pairs = enumerate(zip(tensors, expected, strict=True))
    wrong = [index for index, (got, want) in pairs if got.dtype != want.dtype or not torch.equal(got.cpu(), want)]
    assert not wrong, f"tensors {wrong} are wrong"


def assert_arrived(tensors, expected, device):
    assert {tensor.device for tensor in tensors} == {torch.device(device)}
    assert_values(tensors, expected)
    assert not any(tensor.is_pinned() for tensor in tensors if tensor.is_cpu)


class Reader:
    """Queued work that reads `tensors` on the current stream, and does not keep them alive.

    It is a download, because the simulator runs a kernel as soon as it is launched.
    """

    def __init__(self, tensors):
        self._stream = torch.accelerator.current_stream(tensors[0].device.index)
        self._read = [tensor.to("cpu", non_blocking=True) for tensor in tensors]

    def assert_saw(self, expected):
        self._stream.synchronize()
        assert_values(self._read, expected)
