"""Tells when an op's body may be called directly.

A `custom_op` spends 40 to 150 microseconds in Python on its way through the dispatcher, which is more than the kernels
of a small batch take. Where nothing is listening, the detour changes nothing, so hot eager paths skip it.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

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


def refuse_tangents(*arguments: object) -> None:
    """A `custom_op` drops forward-mode tangents in silence."""
    if not torch.compiler.is_compiling() and forward_ad._current_level >= 0:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor) and argument.is_floating_point()]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError("opspack's ops have no forward-mode derivative; use backward() or autograd.grad")
