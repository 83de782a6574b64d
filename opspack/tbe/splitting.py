"""Splits a lookup's output into its features, with no copy. Nothing else has the output, so they may be written to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opspack.runtime import private
from opspack.runtime.private import outside_dynamo
from opspack.runtime.tracing import refuse_batched_grads


def split_rows(output: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    return [output] if len(counts) == 1 else output.unsafe_split_with_sizes(counts)


def split_columns(output: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    if len(widths) == 1:
        return [output]
    traced = torch.compiler.is_compiling() or private.is_jit_tracing() or private.in_transform()
    return output.unsafe_split_with_sizes(widths, 1) if traced or not output.requires_grad else _split(output, widths)


class _SplitColumns(torch.autograd.Function):
    """Most models join the features again, by `cat` or `stack`. Their gradients then need no joining."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.widths = widths
        return tuple(output.unsafe_split_with_sizes(widths, 1))

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        refuse_batched_grads(grads)
        traced = torch.compiler.is_compiling() or private.dispatch_modes() or torch.is_grad_enabled()
        if traced or not _are_side_by_side(grads, ctx.widths):
            return torch.cat(grads, 1), None
        return grads[0].as_strided((len(grads[0]), sum(ctx.widths)), grads[0].stride()), None


_split = private.bare_apply(_SplitColumns)


def _are_side_by_side(grads: Sequence[Tensor], widths: Sequence[int]) -> bool:
    """Whether they are consecutive columns of one matrix."""
    first = grads[0]
    if type(first) is not Tensor or first.layout is not torch.strided or not first.numel():
        return False
    strides, address, size = (first.stride(0), 1), first.data_ptr(), first.element_size()
    for grad, width in zip(grads, widths, strict=True):
        if type(grad) is not Tensor or grad.stride() != strides or grad.data_ptr() != address:
            return False
        address += width * size
    return first.untyped_storage().data_ptr() == grads[-1].untyped_storage().data_ptr() != 0
