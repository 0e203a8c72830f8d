"""Every use of torch's private Python API. Look here first when a new release of torch breaks the package."""

import functools
import inspect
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


def on_cuda_init(callback: Callable[[], object]) -> None:
    """Calls `callback` when this process first uses CUDA. A child that is forked before then inherits the request."""
    torch.cuda._lazy_call(callback)


def keep_cudnn_off() -> None:
    """Turns cuDNN off, and makes later attempts to turn it on do nothing."""
    torch._C._set_cudnn_enabled(False)
    torch._C._set_cudnn_enabled = lambda arg: None
    module: Any = type(torch.backends.cudnn)
    module.enabled = property(lambda _: False, lambda _, value: None)


def keep_cuda_allocator_simple() -> None:
    """Overrides a request for expandable segments, which need the driver's virtual memory."""
    on_cuda_init(lambda: torch._C._accelerator_setAllocatorSettings("expandable_segments:False"))


def count_devices_without_nvml() -> None:
    """Makes torch ask the runtime for the number of devices, and not the driver of a real GPU."""
    torch.cuda._device_count_nvml = lambda: -1


def broadcast_without_nccl() -> None:
    """Makes `nn.DataParallel` copy between devices, as it does in a build without NCCL."""
    comm: Any = torch.nn.parallel.comm
    native: Any = torch._C
    comm.nccl.is_available = lambda tensors: False
    native._broadcast = lambda tensor, devices: [tensor.detach().to(device) for device in devices]
    native._broadcast_out = lambda tensor, out: [target.copy_(tensor) for target in out]
    native._broadcast_coalesced = lambda tensors, devices, size: [
        [tensor.detach().to(device) for tensor in tensors] for device in devices
    ]


def replace_nccl_with_gloo(announce: Callable[[], None]) -> None:
    """Makes each process group that would use NCCL use gloo, and calls `announce` the first time."""
    c10d: Any = torch.distributed.distributed_c10d
    create, announce = c10d._new_process_group_helper, functools.cache(announce)

    def create_with_gloo(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create).bind(*args, **kwargs)
        if "nccl" in str(c10d.BackendConfig(call.arguments["backend"])):
            announce()
            call.arguments.update(backend=c10d.Backend("gloo"), backend_options=None, device_id=None)
        return create(*call.args, **call.kwargs)

    c10d._new_process_group_helper = create_with_gloo
