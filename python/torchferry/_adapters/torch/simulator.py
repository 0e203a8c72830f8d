"""What the simulator changes in torch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from torchferry._adapters.torch import TORCH
from torchferry._support.patches import Patches

TORCH.require("the simulator")


def register_device_module(name: str, module: Any) -> None:
    torch._register_device_module(name, module)


def custom_device_type() -> int:
    """The number of the PrivateUse1 device type, as `torch.Stream` takes it."""
    return int(torch._C._autograd.DeviceType.PrivateUse1.value)


def wrap_backward(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Wraps the function through which `backward()` and `grad()` enter autograd."""
    patches.wrap(torch.autograd, "_engine_run_backward", wrapper)


def fit_cuda_to_stand_in() -> None:
    """For the rest of the process."""
    TORCH.require("the simulator's cuda")
    _keep_cudnn_off()
    _keep_cuda_allocator_simple()
    _count_devices_without_nvml()
    _broadcast_without_nccl()


def on_cuda_init(callback: Callable[[], object]) -> None:
    """Calls `callback` when this process first uses CUDA. A child that is forked before then inherits the request."""
    torch.cuda._lazy_call(callback)


def _keep_cudnn_off() -> None:
    """Turns cuDNN off, and makes later attempts to turn it on do nothing."""
    torch._C._set_cudnn_enabled(False)
    torch._C._set_cudnn_enabled = lambda arg: None
    module: Any = type(torch.backends.cudnn)
    module.enabled = property(lambda _: False, lambda _, value: None)


def _keep_cuda_allocator_simple() -> None:
    """Overrides a request for expandable segments, which need the driver's virtual memory."""
    on_cuda_init(lambda: torch._C._accelerator_setAllocatorSettings("expandable_segments:False"))


def _count_devices_without_nvml() -> None:
    """Makes torch ask the runtime for the number of devices, and not the driver of a real GPU."""
    torch.cuda._device_count_nvml = lambda: -1


def _broadcast_without_nccl() -> None:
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
    TORCH.require("gloo in place of NCCL")
    c10d: Any = torch.distributed.distributed_c10d
    create, announce = c10d._new_process_group_helper, functools.cache(announce)

    def create_with_gloo(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create).bind(*args, **kwargs)
        if "nccl" in str(c10d.BackendConfig(call.arguments["backend"])):
            announce()
            call.arguments.update(backend=c10d.Backend("gloo"), backend_options=None, device_id=None)
        return create(*call.args, **call.kwargs)

    c10d._new_process_group_helper = create_with_gloo
