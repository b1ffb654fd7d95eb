"""Tells the native stack reader what torch's objects look like. Importing this does it."""

import contextlib
import ctypes
from pathlib import Path
from typing import Any

import torch
from torch_simple_trace import _native
from torch_simple_trace._torch_internals.adapters import adapts

# By file and name, because programs often replace these functions with wrappers of their own.
_LABELS = [
    ("_tensor_str.py", "_str", "Tensor.__repr__"),
    ("serialization.py", "load", "torch.load"),
    ("nn/modules/module.py", "load_state_dict", "Module.load_state_dict"),
    ("nn/utils/clip_grad.py", "clip_grad_norm_", "nn.utils.clip_grad"),
    ("nn/utils/clip_grad.py", "clip_grad_value_", "nn.utils.clip_grad"),
]


def _offset_of_tensor_impl() -> int:
    """Where a tensor's Python object keeps its pointer, which differs between releases."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch._C.TensorBase.__new__(torch.Tensor)
        words = (ctypes.c_size_t * (torch._C.TensorBase.__basicsize__ // 8)).from_address(
            id(tensor)
        )
        if tensor._cdata not in list(words):
            raise TypeError("a tensor's object has another layout")
        return 8 * list(words).index(tensor._cdata)


@adapts("torch.autograd.graph", otherwise="ops have no module or source line")
def _describe_the_stack(graph: Any) -> None:
    torch_folder = Path(torch.__file__).parent
    _native.set_torch_objects(
        {
            "tensor_type": torch.Tensor,
            "tensor_offset": _offset_of_tensor_impl(),
            "parameter_type": torch.nn.Parameter,
            "module_type": torch.nn.Module,
            "optimizer_type": torch.optim.Optimizer,
            "module_call_code": torch.nn.Module.__call__.__code__,
            "run_backward_code": graph._engine_run_backward.__code__,
            "grad_code": torch.autograd.grad.__code__,
            "optimizer_step_code": torch.optim.Optimizer.profile_hook_step(print).__code__,
            "current_node": torch._C._current_autograd_node,
            "saved_tensor_prefix": "_raw_saved_",
            "children_attribute": "_modules",
            "parameters_attribute": "_parameters",
            "buffers_attribute": "_buffers",
            "sharded_mixin": "FSDPModule",
            "local_attributes": {"DTensor": "_local_tensor", "AsyncCollectiveTensor": "elem"},
            "replicating_class": "DistributedDataParallel",
            "replicated_attribute": "_module_parameters",
            "hooks_attribute": "_comm_hooks",
            "distributed_class": "DTensor",
            "spec_attribute": "_spec",
            "graph_class": "GraphModule",
            "wrappers": {
                "OptimizedModule": "_orig_mod",
                "DataParallel": "module",
                "DistributedDataParallel": "module",
                "FullyShardedDataParallel": "_fsdp_wrapped_module",
                "ActivationWrapper": "_checkpoint_wrapped_module",
                "DeepSpeedEngine": "module",
                "_FabricModule": "_forward_module",
                "PeftModel": "base_model",
                "PeftMixedModel": "base_model",
                "BaseTuner": "model",
            },
            "checks_folder": f"{Path(__file__).parents[1] / '_checks'}/",
            "checkpoint_file": str(torch_folder / "utils" / "checkpoint.py"),
            "labels": [(str(torch_folder / file), name, label) for file, name, label in _LABELS],
            "standard_library": f"{Path(contextlib.__file__).parent}/",
            "hidden_files": [
                f"{torch_folder}/",
                f"{Path(__file__).parents[1]}/",
                *("<frozen ", "<eval_with_key>", "/torchinductor_", "/triton/runtime/"),
            ],
        }
    )
