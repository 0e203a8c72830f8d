"""Every use of torch's private Python API. Look here first when a new release of torch breaks the package."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._tensor import _rebuild_from_type_v2
from torch._utils import _get_obj_state
from torch.utils.data._utils.collate import collate_tensor_fn as collate_tensor_fn
from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map
from torch.utils.data._utils.fetch import _BaseDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter


def fetcher_of(frame: FrameType | None) -> Any:
    """The DataLoader's fetcher, which calls `collate_fn`, if `frame` is one of its methods; otherwise None."""
    owner = frame.f_locals.get("self") if frame is not None and frame.f_code.co_name == "fetch" else None
    return owner if isinstance(owner, _BaseDatasetFetcher) else None


def is_worker_loop(frame: FrameType | None) -> bool:
    """Whether `frame` is a loader worker's loop, torch's or torchdata's, which queues what its fetcher returns."""
    return frame is not None and frame.f_code.co_name == "_worker_loop"


def is_loader_iterator(iterator: object) -> bool:
    """Whether this is a DataLoader's own iterator, which has started its workers already."""
    return isinstance(iterator, _BaseDataLoaderIter)


def reduce_tensor_subclass(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What `Tensor.__reduce_ex__` returns for a subclass, but around a plain tensor and not around its storage."""
    plain = torch.Tensor.as_subclass(tensor, torch.Tensor)
    return _rebuild_from_type_v2, (torch.Tensor.detach, type(tensor), (plain,), _get_obj_state(tensor))


def register_device_module(name: str, module: object) -> None:
    torch._register_device_module(name, module)


def custom_device_type() -> int:
    """The number of the PrivateUse1 device type, as `torch.Stream` takes it."""
    return int(torch._C._autograd.DeviceType.PrivateUse1.value)


def wrap_backward(wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Wraps the function through which `backward()` and `grad()` enter autograd. Returns a function that undoes it."""
    original = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = wrap(original)
    return lambda: setattr(torch.autograd, "_engine_run_backward", original)
