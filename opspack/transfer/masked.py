"""`masked_index_put` and `masked_index_select`: the ops, their gradients and the public functions."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from opspack.meta import transfer as meta
from opspack.runtime.operators import operator
from opspack.runtime.tracing import fx_leaf, in_place
from opspack.transfer import rows


@operator("masked_index_put_", meta.masked_index_put_, mutates=("dst",), pure=False)
def _put_(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None, sms: int) -> None:
    rows.copy_rows(rows.PUT, dst, indices, values, count, sms, torch.are_deterministic_algorithms_enabled())


@operator("masked_index_select_", meta.masked_index_select_, mutates=("dst",), pure=False)
def _select_(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None, sms: int) -> None:
    rows.copy_rows(rows.SELECT, dst, indices, values, count, sms)


@operator("masked_index_put", meta.masked_index_put, pure=False)
def _put(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None) -> Tensor:
    return rows.with_rows(rows.PUT, dst, indices, values, count)


@operator("masked_index_select", meta.masked_index_select, pure=False)
def _select(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None) -> Tensor:
    return rows.with_rows(rows.SELECT, dst, indices, values, count)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, indices, values, count = inputs
    ctx.save_for_backward(indices, count)
    ctx.values_rows, ctx.values_device = values.shape[0], values.device


def _copied(ctx: Any, limit: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The indices, their positions, and whether the forward pass followed each."""
    indices, count = ctx.saved_tensors
    indices = indices.to(device, torch.int64)
    positions = torch.arange(indices.shape[0], device=device)
    copied = (indices >= 0) & (indices < limit)
    if count is not None:
        count = count.to(device).reshape(())
        copied = copied & (positions < count) & (count <= indices.shape[0])
    return indices, positions, copied


def _zero_rows(tensor: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask[(..., *[None] * (tensor.dim() - 1))], tensor.new_zeros(()), tensor)


def _put_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    limit = grad.shape[0]
    indices, positions, copied = _copied(ctx, limit, grad.device)
    targets = torch.where(copied, indices, limit)  # Skipped entries go to a spare slot.
    writers = indices.new_full((limit + 1,), -1).scatter_reduce(0, targets, positions, "amax")
    grad_dst = grad_values = None
    if ctx.needs_input_grad[0]:
        grad_dst = _zero_rows(grad, writers[:limit] >= 0)
    if ctx.needs_input_grad[2]:
        winners = torch.where(copied & (writers[targets] == positions), indices, -1)
        zeros = grad.new_zeros(()).expand(ctx.values_rows, *grad.shape[1:])
        grad_values = _select(zeros, winners, grad.contiguous(), None).to(ctx.values_device)
    return grad_dst, None, grad_values, None


def _select_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, _, copied = _copied(ctx, ctx.values_rows, grad.device)
    size = indices.shape[0]
    grad_dst = grad_values = None
    if ctx.needs_input_grad[0]:
        grad_dst = _zero_rows(grad, torch.nn.functional.pad(copied, (0, grad.shape[0] - size)))
    if ctx.needs_input_grad[2]:
        device = ctx.values_device
        grad_values = grad.new_zeros((ctx.values_rows, *grad.shape[1:]), device=device)
        if ctx.values_rows > 0:  # Skipped entries add zeros to row 0.
            sources = torch.where(copied, indices, 0).to(device)
            grad_values = grad_values.index_add(0, sources, _zero_rows(grad[:size], ~copied).to(device))
    return grad_dst, None, grad_values, None


_put.register_autograd(_put_backward, setup_context=_setup_context)
_select.register_autograd(_select_backward, setup_context=_setup_context)


def _refuse_gradients(op: str, dst: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{op}_ has no gradient, but {'dst' if dst.requires_grad else 'values'} has requires_grad=True; "
        f"use {op}, or call it under torch.no_grad()"
    )


def _pipeline_sms(preferred_sms: int) -> int:
    if preferred_sms < 1 and preferred_sms != rows.DEFAULT_PIPELINE_SMS:
        raise ValueError(f"preferred_sms is {preferred_sms}; pass a positive number, or -1 for the default")
    return preferred_sms


@in_place
def masked_index_put_(
    dst: Tensor,
    indices: Tensor,
    values: Tensor,
    count: Tensor | None = None,
    use_pipeline: bool = False,
    preferred_sms: int = -1,
) -> Tensor:
    """Sets `dst[indices[n]] = values[n]` for each `n < count` with `indices[n] >= 0`, and returns `dst`.

    If any argument is on a GPU, the copy is queued on its current stream and the others may be page-locked host memory.
    Wait for the stream before the CPU touches those. Of duplicate targets the last wins, except that on CUDA they
    race unless `torch.use_deterministic_algorithms(True)` is set.

    Args:
        dst: `[rows, ...]`, of any dtype.
        indices: `[N]`, int32 or int64.
        values: `[N or more, ...]`, with the dtype and row shape of `dst`.
        count: one int32 or int64, read by the kernel. `None` means `N`.
        use_pipeline: confines a CUDA kernel to a few SMs, leaving the rest to other streams.
        preferred_sms: how many, with `use_pipeline`. -1 means an eighth of the GPU.
    """
    if (dst.requires_grad or values.requires_grad) and torch.is_grad_enabled():
        _refuse_gradients("masked_index_put", dst)
    _put_(dst, indices, values, count, _pipeline_sms(preferred_sms) if use_pipeline else rows.ALL_SMS)
    return dst


@in_place
def masked_index_select_(
    dst: Tensor,
    indices: Tensor,
    values: Tensor,
    count: Tensor | None = None,
    use_pipeline: bool = False,
    preferred_sms: int = -1,
) -> Tensor:
    """Sets `dst[n] = values[indices[n]]` for each `n < count` with `indices[n] >= 0`, and returns `dst`.

    `dst` needs a row for each index. The arguments are otherwise those of `masked_index_put_`.
    """
    if (dst.requires_grad or values.requires_grad) and torch.is_grad_enabled():
        _refuse_gradients("masked_index_select", dst)
    _select_(dst, indices, values, count, _pipeline_sms(preferred_sms) if use_pipeline else rows.ALL_SMS)
    return dst


@fx_leaf
def masked_index_put(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None = None) -> Tensor:
    """`masked_index_put_` on a copy of `dst`, differentiable in `dst` and `values`. The last duplicate always wins."""
    return _put(dst, indices, values, count)


@fx_leaf
def masked_index_select(dst: Tensor, indices: Tensor, values: Tensor, count: Tensor | None = None) -> Tensor:
    """`masked_index_select_` on a copy of `dst`, differentiable in `dst` and `values`."""
    return _select(dst, indices, values, count)
