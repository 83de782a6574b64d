"""Tells when an op's body may be called directly.

A `custom_op` spends 40 to 150 microseconds in Python on its way through the dispatcher, which is more than the kernels
of a small batch take. Where nothing is listening, the detour changes nothing, so hot eager paths skip it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from opspack.runtime import private

F = TypeVar("F", bound=Callable[..., Any])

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


def outside_dynamo(function: F) -> F:
    """Keeps Dynamo from compiling `function`, or what it calls, when C++ calls it back inside a compiled function.

    Unlike `torch.compiler.disable`, this costs nothing for each call and does not import Dynamo.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _requires_grad(tensor: Tensor) -> bool:
    """At any level of `torch.func`'s wrappers."""
    wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.requires_grad or (wrapped and _requires_grad(_functorch.get_unwrapped(tensor)))


def _inside_func_grad() -> bool:
    return any(level.key() == _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack() or ())


def refuse_tangents(*arguments: object) -> None:
    """A `custom_op` drops forward-mode tangents in silence, and `torch.func` cannot run its backward."""
    if torch.compiler.is_compiling():
        if forward_ad._current_level >= 0 and any(map(_can_have_tangent, arguments)):
            _refuse_forward_mode()
        return
    if forward_ad._current_level >= 0:
        duals = (forward_ad.unpack_dual(argument) for argument in filter(_can_have_tangent, arguments))
        if any(dual.tangent is not None for dual in duals):
            _refuse_forward_mode()
    if (
        torch._C._are_functorch_transforms_active()
        and torch.is_grad_enabled()
        and _inside_func_grad()
        and any(isinstance(argument, Tensor) and _requires_grad(argument) for argument in arguments)
    ):
        raise NotImplementedError("torch.func cannot differentiate opspack's ops; use backward() or autograd.grad")


def _can_have_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _refuse_forward_mode() -> None:
    """Compiled code cannot tell which tensors have tangents, and a graph break would lose them. So compiling fails."""
    raise NotImplementedError("opspack's ops have no forward-mode derivative; use backward() or autograd.grad")


# As `torch.compiler.assume_constant_result`, without importing Dynamo: it is called while tracing.
_refuse_forward_mode._dynamo_marked_constant = True  # type: ignore[attr-defined]
