"""Torch's private Python interfaces, by subject. Look here first when a new release of torch breaks the package."""

from torchferry._support.library import Library

TORCH = Library(
    "torch",
    {
        "tensors without memory": [
            "torch:Tensor._make_subclass",
            "torch:Tensor._make_wrapper_subclass",
            "torch:Tensor._cdata",
            "torch:Tensor._version",
            "torch._C:_swap_tensor_impl",
            "torch._C:_disabled_torch_function_impl",
            "torch._C:_DisableAutocast",
            "torch._C:_set_conj",
            "torch._C:_set_neg",
            "torch._C:DisableTorchFunctionSubclass",
            "torch._C:TensorBase.data",
        ],
        "changing a module": [
            "torch.nn:Module._apply",
            "torch.nn:Module._save_to_state_dict",
            "torch.nn:RNNBase._update_flat_weights",
        ],
        "loading a state dict": [
            "torch.nn:Module._load_from_state_dict",
            "torch.nn.modules.module:_IncompatibleKeys",
            "torch.nn.modules.module:_EXTRA_STATE_KEY_SUFFIX",
            "torch.nn.modules.batchnorm:_NormBase",
        ],
        "types that are registered with pytree": ["torch.utils._pytree:SUPPORTED_NODES"],
        "the hand-off": [
            "torch._tensor:_rebuild_from_type_v2",
            "torch._utils:_get_obj_state",
            "torch.utils.data:DataLoader._get_iterator",
            "torch.utils.data._utils.collate:collate_tensor_fn",
            "torch.utils.data._utils.collate:default_collate_fn_map",
            "torch.utils.data._utils.fetch:_BaseDatasetFetcher.fetch",
            "torch.utils.data._utils.worker:_worker_loop",
            "torch.utils.data.dataloader:_BaseDataLoaderIter",
            "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
        ],
        "running between compiled frames": [
            "torch._C:_dynamo.eval_frame._FrameAction.SKIP",
            "torch._C:_dynamo.eval_frame._FrameExecStrategy",
            "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
            "torch._C:_dynamo.eval_frame.set_eval_frame",
            "torch.nn:Module._compiled_call_impl",
        ],
        "compiling a marked class": ["torch._dynamo.trace_rules:is_callable_allowed"],
        "tracing `to`": [
            "torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH",
            "torch._dynamo.guards:_get_closure_vars",
            "torch._dynamo.guards:install_guard",
            "torch._dynamo.source:AttrSource",
            "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
        ],
        "reading what torch.save wrote": [
            "torch._subclasses.fake_tensor:FakeTensor",
            "torch._subclasses.fake_tensor:FakeTensorMode",
        ],
        "the simulator": [
            "torch:_register_device_module",
            "torch._C:_autograd.DeviceType.PrivateUse1",
            "torch.autograd:_engine_run_backward",
        ],
        "the simulator's cuda": [
            "torch._C:_set_cudnn_enabled",
            "torch._C:_accelerator_setAllocatorSettings",
            "torch._C:_broadcast",
            "torch._C:_broadcast_out",
            "torch._C:_broadcast_coalesced",
            "torch.cuda:_lazy_call",
            "torch.cuda:_device_count_nvml",
            "torch.nn.parallel.comm:nccl.is_available",
        ],
        "gloo in place of NCCL": ["torch.distributed.distributed_c10d:_new_process_group_helper"],
    },
)
