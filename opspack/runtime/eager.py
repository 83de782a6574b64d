"""Tells when an op's body may be called directly.

A `custom_op` spends 40 to 150 microseconds in Python on its way through the dispatcher, which is more than the kernels
of a small batch take. Where nothing is listening, the detour changes nothing, so hot eager paths skip it.
"""

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether no compiler, mode, transform, tracer, profiler or tensor subclass would see an op on `tensors`."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or not (tensor.is_cuda or tensor.is_cpu)):
            return False
    return True
