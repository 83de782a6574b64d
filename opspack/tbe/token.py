"""How backward comes to return a `RowGradient` through the dispatcher, and from a compiled graph."""

from typing import Any

import torch
from torch import Tensor

from opspack.runtime import private
from opspack.runtime.private import outside_dynamo, pytree
from opspack.tbe import ops, ownership
from opspack.tbe.contents import Contents
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import Layout
from opspack.tbe.parts import Part, Sum


def row_gradient(
    output_grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    spec: str,
    table_dtype: torch.dtype,
    dtype: torch.dtype,
) -> RowGradient:
    layout, lookups = Layout.of(spec), ops.sort(indices, offsets, weights, spec)
    part = Part.of(ops.for_owner(layout, ownership.owned(output_grad), lookups))
    total = Sum(layout.owner.spec, output_grad.device, [part])
    return _wrap(total, table_dtype == torch.float16, dtype)


class Token(Tensor):
    """An empty tensor that the lookup takes, so that its backward returns a `RowGradient`.

    AOTAutograd traces a tensor subclass only below an op that has a subclass argument. This is that argument. Eager
    code that nothing observes passes the plain tensor inside it.
    """

    __torch_function__ = private.no_torch_function
    empty: Tensor

    @staticmethod
    def __new__(cls, inner: Tensor) -> "Token":
        self = private.make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.empty = inner
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Token(device='{self.device}')"

    def _stable_hash_for_caching(self) -> str:
        """What AOTAutograd's cache keys it by."""
        return str(self.device)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["empty"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, size: Any, stride: Any) -> "Token":
        return Token(inner["empty"])

    @classmethod
    @outside_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.opspack.tbe_lookup.default:
            return op(*args[:4], None, *args[5:])
        if op is torch.ops.opspack.tbe_dot.default:
            return op(*args[:4], args[4].empty, *args[5:])
        if op is torch.ops.opspack.tbe_table_grad.default:
            output_grad, indices, offsets, per_sample_weights, _, spec, dtype = args
            return row_gradient(output_grad, indices, offsets, per_sample_weights, spec, dtype, dtype)
        args, kwargs = pytree.tree_map_only(Token, lambda token: token.empty, (args, kwargs or {}))
        return pytree.tree_map_only(Tensor, Token, op(*args, **kwargs))


class TracedGradient(RowGradient):
    """A `RowGradient` while a backward is traced. Only this class can be taken apart into a graph's outputs.

    The real one cannot be a graph's input: what it holds changes from call to call, so Dynamo leaves it to eager code.
    """

    def __getattr__(self, name: str) -> Tensor:
        """Tracing reads the inner tensors as attributes, by the names that `__tensor_flatten__` gives."""
        if name.startswith("_inner_"):
            return self._contents.read().tensors()[int(name.removeprefix("_inner_"))]
        raise AttributeError(f"'RowGradient' object has no attribute {name!r}")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        total = self._contents.read()
        sizes = tuple(len(part.tensors()) for part in total.parts)
        names = [f"_inner_{i}" for i in range(len(total.tensors()))]
        return names, (total.spec, sizes, self._contents.half, self.dtype, self.device)

    @staticmethod
    @outside_dynamo
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> RowGradient:
        spec, sizes, half, dtype, device = context
        tensors = iter(inner.values())
        parts = [Part.of([next(tensors) for _ in range(count)]) for count in sizes]
        if (dense := next(tensors, None)) is not None:
            return _wrap(Sum.exposing(spec, dense), half, dtype)
        return _wrap((Sum.borrowing if _are_real(list(inner.values())) else Sum)(spec, device, parts), half, dtype)


def _are_real(tensors: list[Tensor]) -> bool:
    return all(type(tensor) is Tensor and not private.is_functional(tensor) for tensor in tensors)


@outside_dynamo
def _wrap(total: Sum, half: bool, dtype: torch.dtype) -> RowGradient:
    real = _are_real(total.tensors()[:2])  # An output gradient, and what was sorted from the lookups.
    return (RowGradient if real else TracedGradient)(Contents(total, half, traced=not real), dtype)
