"""Every use of torch's private Python API. Look here first when a new release of torch breaks the package."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._tensor import _rebuild_from_type_v2
from torch._utils import _get_obj_state
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.data._utils.collate import collate_tensor_fn as collate_tensor_fn
from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map
from torch.utils.data._utils.fetch import _BaseDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
DisableAutocast = torch._C._DisableAutocast  # leaving `torch.autocast` would clear the cache of other threads too
make_subclass = torch.Tensor._make_subclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
swap_tensor_impl = torch._C._swap_tensor_impl
set_tensor_data = vars(torch._C.TensorBase)["data"].__set__  # bypasses a subclass's own `data`
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
TO_COPY = torch.ops.aten._to_copy.default

# The members of nn.Module that offload replaces.
TABLES, APPLY, SAVE_TO_STATE_DICT = ("_parameters", "_buffers"), "_apply", "_save_to_state_dict"
IS_PARAMETER = "_is_param"  # the attribute that makes any tensor an instance of nn.Parameter

START_WORKERS = "_get_iterator"  # the method of a DataLoader that makes its iterator


def _traced_container_has_attributes() -> bool:
    """Runs while dynamo traces `has_attributes`, and guards the compiled code on the answer."""
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    variable = output.current_tx.symbolic_locals["container"].realize()
    if variable in output.side_effects.store_attr_mutations or getattr(variable, "dynamic_attributes", None):
        return True  # the traced code has set one
    if variable.source is None:
        return False  # the traced code has made the container
    guard = AttrSource(variable.source, "__dict__").make_guard(GuardBuilder.SEQUENCE_LENGTH)
    install_guard(guard)
    return bool(eval(guard.name, {"G": output.global_scope, "L": output.local_scope}, _get_closure_vars()))


# As torch.compiler.assume_constant_result, which would import dynamo.
_traced_container_has_attributes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_attributes(container: object) -> bool:
    """`bool(vars(container))`, which dynamo cannot trace for an OrderedDict and does not guard for a named tuple."""
    return _traced_container_has_attributes() if torch.compiler.is_dynamo_compiling() else bool(vars(container))


def graph_break() -> None:
    torch._dynamo.graph_break()


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def copy_to_meta(module: nn.Module) -> Any:
    """A copy of the tree of modules with untied tensors on meta. It shares every other attribute with the original."""

    def on_meta(table: dict[str, Any]) -> dict[str, Any]:
        return {
            name: None if one is None else torch.empty(one.shape, dtype=one.dtype, device="meta")
            for name, one in table.items()
        }

    copy = object.__new__(type(module))
    vars(copy).update({name: one.copy() if type(one) in (list, set) else one for name, one in vars(module).items()})
    parameters = {
        name: one if one is None else nn.Parameter(one, False) for name, one in on_meta(module._parameters).items()
    }
    children = {name: None if child is None else copy_to_meta(child) for name, child in module._modules.items()}
    vars(copy).update(_parameters=parameters, _buffers=on_meta(module._buffers), _modules=children)
    return copy


def load_without_values(path: os.PathLike[str]) -> Any:
    """What `torch.save` wrote, with tensors that have no memory. `offset_in_archive` says where their values are."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        return torch.load(path, map_location="cpu", weights_only=True)


def offset_in_archive(tensor: torch.Tensor) -> int | None:
    """Where the storage of a tensor from `load_without_values` begins. None if its values are not just those bytes."""
    from torch._subclasses.fake_tensor import FakeTensor

    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def bytes_in_archive(tensor: torch.Tensor) -> int:
    """The size of that storage. Torch 2.10 multiplies it by the size of an element once too often."""
    return tensor.untyped_storage().nbytes() // (tensor.itemsize if torch.__version__ < "2.11" else 1)


def rnn_weight_cache(module: Any, fetch: Callable[[Any], Any]) -> dict[str, Any]:
    """The attributes in which a recurrent layer caches its weights, filled with `fetch` of each that it has now."""
    weights = [fetch(getattr(module, name, None)) for name in module._flat_weights_names]
    return {"_flat_weights": weights, "_flat_weight_refs": [None] * len(weights)}


def apply_to_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, with `convert` in place of `Tensor.to`."""
    module._apply(convert)


def contents_id(tensor: torch.Tensor) -> int:
    """A number that follows a tensor's contents through `swap_tensor_impl`."""
    return tensor._cdata


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def wait_for_collective(result: Any) -> None:
    """`result` is what an operator of the c10d namespace has returned."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject):
            torch.distributed.Work.unbox(leaf).wait()


def written_arguments(operator: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for position, formal in enumerate(operator._schema.arguments if operator._schema.is_mutable else ()):
        if formal.alias_info is not None and formal.alias_info.is_write:
            yield args[position] if position < len(args) else kwargs.get(formal.name)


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


def register_device_module(name: str, module: Any) -> None:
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
