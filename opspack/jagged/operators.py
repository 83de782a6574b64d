"""Registers a jagged op, and calls its body directly where the dispatcher would only cost time."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from opspack.runtime.eager import refuse_tangents, unobserved
from opspack.runtime.tracing import refuse_batched_grads

P = ParamSpec("P")
R = TypeVar("R")

_SCALARS = frozenset([int, float, bool, str, type(None)])


class Operator(Generic[P, R]):
    """`torch.ops.opspack.<name>`. Call it with positional arguments."""

    def __init__(self, name: str, body: Callable[P, R], fake: Callable[..., Any], waits: bool = False) -> None:
        """An op that `waits` for the GPU is tagged, so that the compiler keeps it out of CUDA graphs."""
        tags = [torch.Tag.cudagraph_unsafe] if waits else []
        self.definition = torch.library.custom_op(f"opspack::{name}", body, mutates_args=(), tags=tags)
        self.definition.register_fake(fake)
        self._name = name
        self._body = body
        self._recorded: Callable[..., R] = self.definition

    def register_autograd(self, backward: Callable[..., tuple[Any, ...]], setup_context: Callable[..., None]) -> None:
        self.definition.register_autograd(backward, setup_context=setup_context)
        body: Callable[..., R] = self._body

        def forward(ctx: Any, *inputs: Any) -> R:
            output = body(*inputs)
            setup_context(ctx, inputs, output)
            return output

        def flat_backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            refuse_batched_grads(grads)
            return tuple(None if isinstance(grad, list) else grad for grad in backward(ctx, *grads))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(flat_backward)}
        function: Any = type(self._name, (torch.autograd.Function,), methods)
        self._recorded = function.apply

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        refuse_tangents(*args)
        if not torch.compiler.is_compiling() and (tensors := _plain_tensors(args)) and unobserved(*tensors):
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
                return self._recorded(*args)
            return self._body(*args, **kwargs)
        result: R = self.definition(*args)
        return result


def _plain_tensors(args: Sequence[Any]) -> list[Tensor] | None:
    """The tensors among `args`, or `None` if the dispatcher must convert or refuse an argument."""
    tensors = []
    for arg in args:
        if type(arg) in _SCALARS:
            continue
        if isinstance(arg, Tensor) and not (arg.is_conj() or arg.is_neg()):
            tensors.append(arg)
        elif isinstance(arg, (list, tuple)) and (inner := _plain_tensors(arg)) is not None:
            tensors += inner
        else:
            return None
    return tensors


def operator(name: str, fake: Callable[..., Any], waits: bool = False) -> Callable[[Callable[P, R]], Operator[P, R]]:
    return lambda body: Operator(name, body, fake, waits)
