"""Fake kernels of attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.meta.jagged import FLOATS, check_device, check_ints, check_offsets, require
from opspack.runtime.integers import is_size

MAX_WIDTH = 256
MAX_ROWS = 10**9
"""Over all heads. The Triton kernels add two positions, and number their programs, in 32 bits."""
MAX_ROW = 2**22
"""Elements in a row, over all heads. Within a tile, the Triton kernels address in 32 bits."""
ACTIVATIONS = ("softmax", "silu")


class Arguments(NamedTuple):
    """Those of the forward op, with which the backward op's end."""

    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor
    q_offsets: Tensor | None
    num_targets: Tensor | None
    activation: str
    causal: bool
    scale: float | None
    divisor: float
    window: int | None
    context: int
    max_length: int | None

    @property
    def softmax(self) -> bool:
        return self.activation == "softmax"


def _check_heads(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.dim() != 3:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; view it as [total, heads, dim]")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to float32, float16, bfloat16 or float64")
    if tensor.dtype != q.dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype} but q has {q.dtype}; convert one of them")
    check_device(name, tensor, q)
    rows, heads, width = tensor.shape
    require(
        heads == q.shape[1],
        lambda: f"{name} has {heads} heads but q has {q.shape[1]}; to share heads, expand or repeat them",
    )
    require(width >= 1, lambda: f"{name} has heads of width {width}; they must be 1 to {MAX_WIDTH} wide")
    require(width <= MAX_WIDTH, lambda: f"{name} has heads of width {width}; split them into {MAX_WIDTH} or less")
    for count in rows, rows * heads:
        require(count <= MAX_ROWS, lambda: f"{name} has {rows} rows of {heads} heads; pass at most {MAX_ROWS} in all")
    require(heads * width <= MAX_ROW, lambda: f"{name} has {heads} heads; pass at most {MAX_ROW // width} in a call")


def _check_size(name: str, size: int, least: int, otherwise: str = "") -> None:
    if not is_size(size):
        raise TypeError(f"{name} is a {type(size).__name__}; pass an int")
    require(size >= least, lambda: f"{name} is {size}; it must be {least} or more{otherwise}")


def _check_factor(name: str, factor: float) -> None:
    if not 1e-30 <= factor <= 1e30:
        raise ValueError(f"{name} is {factor}; it must be positive, from 1e-30 to 1e30")


def _check_batch(q: Tensor, k: Tensor, offsets: Tensor, q_offsets: Tensor | None, num_targets: Tensor | None) -> None:
    batch = check_offsets("offsets", offsets, q)
    if q_offsets is None:
        require(
            q.shape[0] == k.shape[0],
            lambda: f"q has {q.shape[0]} rows but k has {k.shape[0]}; for fewer queries than keys, pass q_offsets",
        )
    else:
        own = check_offsets("q_offsets", q_offsets, q)
        require(own == batch, lambda: f"q_offsets has {own + 1} entries but offsets has {batch + 1}; they must agree")
    if num_targets is not None:
        count = check_ints("num_targets", num_targets, q)
        require(count == batch, lambda: f"num_targets has {count} entries; pass one for each of {batch} sequences")


def _check(given: Arguments) -> None:
    q, k, v = given[:3]
    for name, tensor in ("q", q), ("k", k), ("v", v):
        _check_heads(name, tensor, q)
    require(k.shape[2] == q.shape[2], lambda: f"k has heads of width {k.shape[2]} but q of {q.shape[2]}; match them")
    require(v.shape[0] == k.shape[0], lambda: f"v has {v.shape[0]} rows but k has {k.shape[0]}; they must agree")
    _check_batch(q, k, given.offsets, given.q_offsets, given.num_targets)
    if given.activation not in ACTIVATIONS:
        raise ValueError(f"activation is {given.activation!r}; pass 'softmax' or 'silu'")
    if given.scale is not None:
        _check_factor("scale", given.scale)
    _check_factor("divisor", given.divisor)
    _check_size("context", given.context, 0)
    if given.window is not None:
        _check_size("window", given.window, 1, ", or None for no window")
    if given.max_length is not None:
        _check_size("max_length", given.max_length, 0, ", or None")


def _check_saved(name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, q: Tensor) -> None:
    def mismatch() -> str:
        return f"{name} must have the forward's shape {list(shape)} and dtype {dtype}"

    if tensor is None or tensor.dtype != dtype or tensor.dim() != len(shape):
        raise ValueError(mismatch())
    check_device(name, tensor, q)
    for got, wanted in zip(tensor.shape, shape, strict=True):
        require(got == wanted, mismatch)


def _log_sums_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _check(given := Arguments(q, k, v, *rest))
    rows, heads, _ = q.shape
    return q.new_empty((rows, heads, v.shape[2])), q.new_empty(
        (heads, rows if given.softmax else 0), dtype=_log_sums_dtype(q)
    )


def attention_backward(
    grad: Tensor, out: Tensor | None, log_sums: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    _check(given := Arguments(q, k, v, *rest))
    rows, heads, _ = q.shape
    _check_saved("grad", grad, (rows, heads, v.shape[2]), q.dtype, q)
    if given.softmax:
        _check_saved("out", out, grad.shape, q.dtype, q)
        _check_saved("log_sums", log_sums, (heads, rows), _log_sums_dtype(q), q)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
