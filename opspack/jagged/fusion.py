"""Lets Inductor see through an op, so that it fuses with its neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode


def decompose_when_compiling(op: torch.library.CustomOpDef, body: Callable[..., Tensor | None]) -> None:
    """Replaces `op` by `body` in compiled graphs, unless `body` returns `None`. Eager calls and export keep the op.

    This happens below autograd, so the op's own backward formula is kept. `torch.library.triton_op` works the same
    way, but it imports Triton when the op is defined, and logs a warning where there is none.
    """

    def rule(mode: FunctionalTensorMode, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if torch._functorch.config.decompose_custom_triton_ops:  # Export turns it off.
            with mode:
                result = body(*args, **kwargs)
            if result is not None:
                return result
        return mode.__torch_dispatch__(func, types, args, kwargs)

    op.register_torch_dispatch(FunctionalTensorMode, rule)


def is_empty(*tensors: Tensor) -> bool:
    """Whether one of them is known to have no elements while tracing. Inductor cannot index such a tensor."""
    return any(isinstance(size, int) and size == 0 for tensor in tensors for size in tensor.shape)
