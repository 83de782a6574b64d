"""Tells when an op may skip the dispatcher, and refuses the transforms that would go wrong in silence."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opspack.runtime import private

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def unobserved(*tensors: Tensor | None) -> bool:
    """Whether no compiler, mode, transform, tracer, profiler or tensor subclass would see an op on `tensors`."""
    if torch.compiler.is_compiling():
        return False
    for observer in private.OBSERVERS:
        if observer():
            return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or not (tensor.is_cuda or tensor.is_cpu)):
            return False
    return True


def refuse_tangents(*arguments: object) -> None:
    """A `custom_op` drops forward-mode tangents in silence, and `torch.func` cannot run its backward."""
    if torch.compiler.is_compiling():
        if private.in_forward_ad() and any(map(_can_have_tangent, arguments)):
            _refuse_forward_mode()
        return
    if private.in_forward_ad():
        duals = (forward_ad.unpack_dual(argument) for argument in filter(_can_have_tangent, arguments))
        if any(dual.tangent is not None for dual in duals):
            _refuse_forward_mode()
    if (
        private.in_transform()
        and torch.is_grad_enabled()
        and private.in_func_grad()
        and any(isinstance(argument, Tensor) and private.requires_grad_at_any_level(argument) for argument in arguments)
    ):
        raise NotImplementedError("torch.func cannot differentiate opspack's ops; use backward() or autograd.grad")


def _can_have_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


@private.called_while_tracing
def _refuse_forward_mode() -> None:
    """Compiled code cannot tell which tensors have tangents, and a graph break would lose them. So compiling fails."""
    raise NotImplementedError("opspack's ops have no forward-mode derivative; use backward() or autograd.grad")
