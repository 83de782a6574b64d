"""`RowGradient`, the unreduced `.grad` of embedding tables, and the token that makes backward return one."""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opspack.tbe import cache, observers, ops
from opspack.tbe.layout import Layout
from opspack.tbe.parts import Contents, Part
from opspack.tbe.rules import NORM_RULES

aten = torch.ops.aten

_HANDLERS: dict[Any, Callable[..., Any]] = {}


class RowGradient(Tensor):
    """The gradient of a `TableBatchedEmbedding`'s weight: its sorted lookups and the gradient of its output.

    It acts as the dense gradient, and takes memory only in proportion to the batch. Accumulation, scaling, norms and
    zeroing keep it so. Any other operation works on a dense copy, with one warning.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _contents: Contents

    @staticmethod
    def __new__(cls, contents: Contents, dtype: torch.dtype, device: torch.device) -> "RowGradient":
        self = Tensor._make_wrapper_subclass(cls, (Layout.of(contents.spec).numel,), dtype=dtype, device=device)
        self._contents = contents
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        contents = self._contents
        held = (
            "dense" if contents.dense is not None else f"{sum(p.lookups[0].shape[0] for p in contents.parts)} lookups"
        )
        return f"RowGradient({held}, size={self.shape[0]}, dtype={self.dtype}, device='{self.device}')"

    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None) -> Tensor:
        """The gradient as a plain tensor of the weight's size."""
        if self._contents.dense is not None:
            return self._contents.dense.to(dtype or self.dtype)
        dense = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        if gradient := self._contents.merged():
            ops.add_gradient(dense, gradient, self._contents.spec)
        return dense.to(dtype or self.dtype)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        if value.shape != self.shape:
            raise ValueError(f"data must have the gradient's shape {list(self.shape)}, got {list(value.shape)}")
        lazy = _is_lazy(value) and value._contents.spec == self._contents.spec
        contents = (list(value._contents.parts), None) if lazy else ([], value.to_dense().to(self.device, self.dtype))
        self._contents.parts, self._contents.dense = contents

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Tensor:
        """Tracing reads the inner tensors as attributes, by the names that `__tensor_flatten__` gives."""
        if name.startswith("_inner_"):
            return self._inner()[int(name.removeprefix("_inner_"))]
        raise AttributeError(f"'RowGradient' object has no attribute {name!r}")

    def _inner(self) -> list[Tensor]:
        contents = self._contents
        return [contents.dense] if contents.dense is not None else [t for part in contents.parts for t in part.held()]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        sizes = tuple(len(part.held()) for part in self._contents.parts)
        return [f"_inner_{i}" for i in range(len(self._inner()))], (self._contents.spec, sizes, self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "RowGradient":
        spec, sizes, dtype, device = context
        tensors = iter(inner.values())
        parts = [Part.of([next(tensors) for _ in range(count)]) for count in sizes]
        return RowGradient(Contents(spec, parts, next(tensors, None)), dtype, device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _HANDLERS[op](*args, **kwargs) if op in _HANDLERS else NotImplemented
        return _run_dense(op, args, kwargs) if result is NotImplemented else result


def _run_dense(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs `op` on dense gradients. One that it writes to, or returns a view of, stays dense."""
    given = {**dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)), **kwargs}
    aliased = tree_leaves([given.get(argument.name) for argument in op._schema.arguments if argument.alias_info])
    written: dict[int, Tensor] = {}

    def densify(gradient: RowGradient) -> Tensor:
        contents = gradient._contents
        if contents.parts:
            _warn_dense(op)
        cache.expect_writes(contents.spec)
        observers.expect_writes(contents.spec)
        dense = gradient.to_dense()
        if any(gradient is other for other in aliased):
            contents.parts, contents.dense = [], dense
            written[id(dense)] = gradient
        return dense

    args, kwargs = tree_map_only(RowGradient, densify, (args, kwargs))
    return tree_map_only(Tensor, lambda result: written.get(id(result), result), op(*args, **kwargs))


_warned = False


def _warn_dense(op: Any) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"{op} turned the gradient of a TableBatchedEmbedding into a dense tensor as large as its tables. That is "
            "right but slow: train the tables with opspack.optim, and keep them out of DDP and dense regularisers.",
            RuntimeWarning,
            stacklevel=2,
        )


def _handles(*overloads: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A handler returns `NotImplemented` for the cases that need a dense gradient."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        _HANDLERS.update(dict.fromkeys(overloads, handler))
        return handler

    return register


def _is_lazy(value: Any) -> bool:
    return isinstance(value, RowGradient) and value._contents.dense is None


def _scaled_parts(self: Any, factor: Any) -> list[Part] | None:
    if not _is_lazy(self) or (isinstance(factor, Tensor) and factor.numel() != 1):
        return None
    if isinstance(factor, Tensor):
        factor = factor.reshape(()).to(self.device, torch.float32, copy=True)
    elif factor == 1:
        return list(self._contents.parts)
    else:
        factor = torch.full((), factor, dtype=torch.float32, device=self.device)
    return [part.times(factor) for part in self._contents.parts]


def _summed_parts(self: Any, other: Any, alpha: Any = 1) -> list[Part] | None:
    if _is_lazy(self) and _is_lazy(other) and self._contents.spec == other._contents.spec:
        return [*self._contents.parts, *(_scaled_parts(other, alpha) or [])]
    return None


def _divided_parts(self: Any, divisor: Any) -> list[Part] | None:
    if isinstance(divisor, Tensor):
        return _scaled_parts(self, 1 / divisor.float()) if divisor.numel() == 1 else None
    return _scaled_parts(self, 1 / divisor) if divisor else None


def _new(combine: Callable[..., list[Part] | None], self: Any, *args: Any, **kwargs: Any) -> Any:
    parts = combine(self, *args, **kwargs)
    return (
        NotImplemented if parts is None else RowGradient(Contents(self._contents.spec, parts), self.dtype, self.device)
    )


def _in_place(combine: Callable[..., list[Part] | None], self: Any, *args: Any, **kwargs: Any) -> Any:
    parts = combine(self, *args, **kwargs)
    if parts is None:
        return NotImplemented
    self._contents.parts = parts
    return self


def _handle_both(combine: Callable[..., list[Part] | None], op: Any, in_place_op: Any) -> None:
    _handles(op.Tensor, op.Scalar)(functools.partial(_new, combine))
    _handles(in_place_op.Tensor, in_place_op.Scalar)(functools.partial(_in_place, combine))


_handle_both(_summed_parts, aten.add, aten.add_)
_handle_both(_scaled_parts, aten.mul, aten.mul_)
_handle_both(_divided_parts, aten.div, aten.div_)


@_handles(aten.detach.default, aten.alias.default)
def _alias(self: RowGradient) -> RowGradient:
    return RowGradient(self._contents, self.dtype, self.device)


@_handles(aten._to_copy.default)
def _to_copy(self: RowGradient, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """Parts keep their own dtype, so a cast only relabels. Autograd casts to the weight's `grad_dtype` this way."""
    dtype, parts = dtype or self.dtype, list(self._contents.parts)
    if not _is_lazy(self) or dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return NotImplemented
    device = self.device if device is None else torch.empty(0, device=device).device
    if device != self.device:
        parts = [Part.of([tensor.to(device) for tensor in part.tensors()]) for part in parts]
    return RowGradient(Contents(self._contents.spec, parts), dtype, device)


@_handles(aten.new_empty_strided.default)
def _new_empty(self: RowGradient, size: Any, stride: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """With `copy_`, this is how autograd copies a gradient that a hook or a debugger still refers to."""
    if not _is_lazy(self) or (tuple(size), tuple(stride), device or self.device) != (self.shape, (1,), self.device):
        return NotImplemented
    return RowGradient(Contents(self._contents.spec), dtype or self.dtype, self.device)


@_handles(aten.copy_.default)
def _copy(self: Any, source: Any, non_blocking: bool = False) -> Any:
    if _summed_parts(self, source) is None or self.device != source.device:
        return NotImplemented
    self._contents.parts = list(source._contents.parts)
    return self


@_handles(aten.zero_.default)
def _zero(self: RowGradient) -> RowGradient:
    self._contents.parts, self._contents.dense = [], None
    return self


@_handles(aten.linalg_vector_norm.default)
def _norm(self: RowGradient, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not _is_lazy(self) or ord not in NORM_RULES:
        return NotImplemented
    gradient = self._contents.merged()
    norm = ops.norm(gradient, self._contents.spec, float(ord)) if gradient else torch.zeros((), device=self.device)
    return norm.to(dtype or self.dtype).reshape((1,) if keepdim else ())


@_handles(aten._foreach_zero_.default)
def _foreach_zero(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


@_handles(aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar)
def _foreach_mul(tensors: list[Tensor], factor: Any) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


@_handles(aten._foreach_norm.Scalar)
def _foreach_norm(tensors: list[Tensor], ord: Any = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


@_handles(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(tensors: list[Any], found_inf: Tensor, inv_scale: Tensor) -> None:
    for gradient in filter(_is_lazy, tensors):
        # The summed gradient is what counts: a per-sample weight may be infinite, or a hot row's sum may overflow.
        found_inf.masked_fill_(~_norm(gradient, torch.inf, dtype=torch.float32).isfinite(), 1)
        gradient.mul_(inv_scale)
    if dense := [t.to_dense() if isinstance(t, RowGradient) else t for t in tensors if not _is_lazy(t)]:
        torch._amp_foreach_non_finite_check_and_unscale_(dense, found_inf, inv_scale)


class Token(Tensor):
    """An empty tensor that the lookup takes, so that its backward returns a `RowGradient`.

    AOTAutograd traces a tensor subclass only below an op that has a subclass argument. This is that argument.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    empty: Tensor

    @staticmethod
    def __new__(cls, inner: Tensor) -> "Token":
        self = Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.empty = inner
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Token(device='{self.device}')"

    def _stable_hash_for_caching(self) -> str:
        """The compile cache cannot see Python dispatch or autograd formulas, and would replay an outdated backward."""
        return f"{_source_hash()} {self.device}"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["empty"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, size: Any, stride: Any) -> "Token":
        return Token(inner["empty"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.opspack.tbe_lookup.default:
            return op(*args[:4], None, *args[5:])
        if op is torch.ops.opspack.tbe_table_grad.default:
            output_grad, indices, offsets, per_sample_weights, _, spec, dtype = args
            part = Part.of([output_grad, *ops.sort(indices, offsets, per_sample_weights, spec)])
            return RowGradient(Contents(spec, [part]), dtype, output_grad.device)
        args, kwargs = tree_map_only(Token, lambda token: token.empty, (args, kwargs or {}))
        return tree_map_only(Tensor, Token, op(*args, **kwargs))


@functools.cache
def _source_hash() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
