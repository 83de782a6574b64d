"""The private names of torch that opspack relies on. `tests/runtime/test_private.py` checks what they mean."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

OBSERVERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch._C._autograd._profiler_enabled,
)
"""Each tells whether something of its kind would see an op: a mode, a transform, `jit.trace` or a profiler."""

IMPLEMENTATION = "_cdata"
"""The attribute of a tensor that has the address of its `TensorImpl`."""

tensor_from_handle = torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr
"""Takes over a capsule's handle of the stable C interface."""

increment_version = torch._C._increment_version
"""Takes a sequence of tensors."""


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its preparations for `torch.func`'s transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def is_traced_subclass(tensor: torch.Tensor) -> bool:
    """While AOTAutograd traces: whether it is a subclass that has yet to be taken apart."""
    return is_traceable_wrapper_subclass(tensor)


def decomposes_ops() -> bool:
    """While AOTAutograd traces: whether that is for a compiler, and not for export, which keeps our ops."""
    return bool(torch._functorch.config.decompose_custom_triton_ops)
