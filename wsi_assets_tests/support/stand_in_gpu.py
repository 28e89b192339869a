"""A device that computes on the CPU, and refuses what a GPU refuses.

That is: tensors of two devices in one operation, `numpy()`, and layers with no repeatable form. Registering it changes
the whole process, so tests use it in a process of their own.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

GPU = "standin:0"
aten = torch.ops.aten
_COPYING = {aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
"""Their indices may be on the CPU."""
_UNREPEATABLE = {aten._adaptive_avg_pool2d_backward, aten.grid_sampler_2d_backward, aten.upsample_bilinear2d_backward}
"""From the list in the documentation of `torch.use_deterministic_algorithms`."""


class OnStandIn(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        tensor.held = values
        return tensor

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"OnStandIn({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operation, _types, args=(), kwargs=None):
        _require_as_a_gpu_would(operation, args, kwargs := kwargs or {})
        result = _on_the_cpu(operation, args, kwargs)
        return return_and_correct_aliasing(operation, args, kwargs, result) if operation._schema.returns else None


def _require_as_a_gpu_would(operation, args, kwargs):
    checked = (args[0], *args[2:]) if operation.overloadpacket in _INDEXING else (args, kwargs)
    strays = [one for one in tree_leaves(checked) if isinstance(one, torch.Tensor) and one.is_cpu and one.ndim]
    if strays and operation.overloadpacket not in _COPYING:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    is_strict = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    if is_strict and operation.overloadpacket in _UNREPEATABLE:
        raise RuntimeError(f"{operation} does not have a deterministic implementation")


def _on_the_cpu(operation, args, kwargs):
    leaves_device = kwargs.get("device") == torch.device("cpu") or (operation is aten.copy_.default and args[0].is_cpu)
    args, kwargs = tree_map_only(OnStandIn, lambda tensor: tensor.held, (args, kwargs))
    result = operation(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    return result if leaves_device else tree_map_only(torch.Tensor, OnStandIn, result)


def register():
    _setup_privateuseone_for_python_backend("standin")
    torch.standin.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.inference_mode = torch.no_grad  # Under it, a tensor that wraps another can have no views.
    torch._C._set_only_lift_cpu_tensors(True)  # Otherwise `torch.tensor` would pass it by.
    # Only operations that take no tensor arrive here, such as `empty`.
    register.library = torch.library.Library("_", "IMPL")
    register.library.fallback(lambda operation, *args, **kwargs: _on_the_cpu(operation, args, kwargs), "PrivateUse1")
