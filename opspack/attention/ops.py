"""`jagged_attention`, its two ops and their autograd."""

from typing import Any

from torch import Tensor

from opspack.attention import kernels
from opspack.attention.kernels.problem import Problem
from opspack.jagged.arguments import as_size, autocast
from opspack.jagged.products import product_op
from opspack.meta import attention as meta
from opspack.runtime.tracing import traceable


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    q_offsets: Tensor | None,
    num_targets: Tensor | None,
    activation: str,
    causal: bool,
    scale: float | None,
    divisor: float,
    window: int | None,
    context: int,
    max_length: int | None,
) -> tuple[Tensor, Tensor]:
    """Also returns the logarithms to base 2 of the softmax's denominators."""
    arguments = meta.Arguments(
        q, k, v, offsets, q_offsets, num_targets, activation, causal, scale, divisor, window, context, max_length
    )
    out, log_sums = meta.attention(*arguments)
    kernels.attend(q.device, Problem.of(arguments), out, log_sums)
    return out, log_sums


def _differentiate(
    grad: Tensor,
    out: Tensor | None,
    log_sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    q_offsets: Tensor | None,
    num_targets: Tensor | None,
    activation: str,
    causal: bool,
    scale: float | None,
    divisor: float,
    window: int | None,
    context: int,
    max_length: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Only a softmax needs `out`."""
    arguments = meta.Arguments(
        q, k, v, offsets, q_offsets, num_targets, activation, causal, scale, divisor, window, context, max_length
    )
    grads = meta.attention_backward(grad, out, log_sums, *arguments)
    out = None if out is None else out.contiguous()
    kernels.differentiate(q.device, Problem.of(arguments), grad, out, log_sums.contiguous(), grads)
    return grads


_attention = product_op("jagged_attention", _attend, meta.attention)
_backward = product_op("jagged_attention_backward", _differentiate, meta.attention_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (out, log_sums), ctx.options = output, inputs[6:]
    ctx.mark_non_differentiable(log_sums)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out if ctx.options[0] == "softmax" else None, log_sums, *inputs[:6])


def _grads(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grads = (None,) * 3 if grad is None else _backward(grad, *ctx.saved_tensors, *ctx.options)
    return *grads, *(None,) * 10


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    raise NotImplementedError(
        "jagged_attention has no second derivative; pad with jagged_to_padded_dense, and use plain matrix products"
    )


_attention.register_autograd(_grads, setup_context=_save)
_backward.register_autograd(_refuse_second_derivative, setup_context=lambda ctx, inputs, output: None)


def _as_float(name: str, number: float) -> float:
    if number is None or isinstance(number, Tensor | str):
        raise TypeError(f"{name} is a {type(number).__name__}; pass a number, or scale q or the result by a tensor")
    return float(number)


@traceable
def jagged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    activation: str = "softmax",
    causal: bool = True,
    scale: float | None = None,
    divisor: float = 1.0,
    window: int | None = None,
    num_targets: Tensor | None = None,
    context: int = 0,
    q_offsets: Tensor | None = None,
    max_length: int | None = None,
) -> Tensor:
    """`activation(scale * q @ k.T) @ v / divisor` within each sequence and head. There is no bias and no dropout.

    Args:
        q: `[total, heads, dim]`, as is `k`. `dim` is at most 256.
        v: `[total, heads, v_dim]`. The result has q's rows and v's width; rows outside all sequences are 0.
        offsets: `[B + 1]`, where each sequence starts, and the last one ends.
        activation: `"softmax"`, or `"silu"` for HSTU's attention.
        causal: whether a row sees only itself and earlier rows.
        scale: `dim ** -0.5` by default.
        divisor: HSTU's N.
        window: how many rows back a row sees, and if not causal, how many on.
        num_targets: `[B]`, how many of each sequence's last rows are candidates, which do not see each other.
        context: how many of each sequence's first rows see all of it but the targets.
        q_offsets: `[B + 1]`, if `q` has only the last rows of each sequence, as in cached inference.
        max_length: the longest sequence's length. It is only a hint for speed, and may be wrong.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError("q, k and v must be tensors of shape [total, heads, dim]; of a Jagged, pass the values")
    q, k, v = autocast(q, k, v)
    factors = None if scale is None else _as_float("scale", scale), _as_float("divisor", divisor)
    sizes = as_size(window), as_size(context), as_size(max_length)
    out: Tensor = _attention(q, k, v, offsets, q_offsets, num_targets, activation, bool(causal), *factors, *sizes)[0]
    return out
