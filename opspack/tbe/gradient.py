"""`RowGradient`, the unreduced `.grad` of embedding tables.

Whatever a program does with it, it gets what a dense gradient would give, or an error that says what to do.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opspack.runtime import faults, private
from opspack.runtime.private import outside_dynamo, pytree
from opspack.tbe import observers
from opspack.tbe.contents import Contents
from opspack.tbe.host import row_cache
from opspack.tbe.layout import FLOATS, SPEC_ATTRIBUTE, Layout
from opspack.tbe.parts import Sum
from opspack.tbe.rules import NORM_RULES

aten = torch.ops.aten

_DETACH = aten.detach.default
_HANDLERS: dict[Any, Callable[..., Any]] = {}


class RowGradient(Tensor):
    """The gradient of a `TableBatchedEmbedding`'s weight: its sorted lookups and the gradient of its output.

    It acts as the dense gradient, and takes memory only in proportion to the batch. Accumulation, scaling, norms and
    zeroing keep it so. Any other operation works on a dense copy, with one warning.
    """

    __torch_function__ = private.no_torch_function
    _contents: Contents

    @staticmethod
    def __new__(cls, contents: Contents, dtype: torch.dtype) -> "RowGradient":
        shape = (Layout.of(contents.spec).numel,)
        self = private.make_wrapper_subclass(cls, shape, dtype=dtype, device=contents.device)
        self._contents = contents
        if contents.half:
            _watch_optimizers()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        held = self._contents.describe()
        return f"RowGradient({held}, size={self.shape[0]}, dtype={self.dtype}, device='{self.device}')"

    @outside_dynamo
    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None) -> Tensor:
        """The gradient as a plain tensor of the weight's size."""
        if (dense := self._contents.dense) is not None:
            return dense.detach().to(dtype or self.dtype)
        with faults.postponed():
            return self._contents.read().to_dense(self.dtype).to(dtype or self.dtype)

    @outside_dynamo
    def _holding(self, total: Sum, dtype: torch.dtype | None = None) -> "RowGradient":
        return type(self)(Contents(total, self._contents.half, self._contents.traced), dtype or self.dtype)

    @outside_dynamo
    def _memory(self, use: object, lasting: bool = True) -> Tensor:
        """The dense tensor that it is from now on."""
        self._note_dense(use)
        return self._contents.expose(self.dtype, use, lasting)

    def _note_dense(self, use: object) -> None:
        if self._contents.dense is None:
            _warn_dense(use)
        _expect_writes(self._contents.spec)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        if value.shape != self.shape:
            raise ValueError(f"data must have the gradient's shape {list(self.shape)}, got {list(value.shape)}")
        value = value.detach().to(self.device, self.dtype)
        if not _is_gradient_of(value, self._contents.spec):
            value = self._holding(Sum.exposing(self._contents.spec, value.to_dense().contiguous()))
        self._contents = value._contents

    # These do not go through the dispatcher.

    def data_ptr(self) -> int:
        self._contents.addressed = self._memory("data_ptr()")
        return self._contents.addressed.data_ptr()

    def storage(self) -> Any:
        return self._memory("storage()").storage()

    def share_memory_(self) -> "RowGradient":
        if self.is_cpu:
            self._contents.addressed = self._memory("share_memory_()").share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.is_cuda or ((dense := self._contents.dense) is not None and dense.is_shared())

    def numpy(self, *, force: bool = False) -> Any:
        return (self._memory("numpy()") if self.is_cpu else self.to_dense()).numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.to_dense().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self._memory("DLPack").__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowGradient":
        return memo.setdefault(id(self), self._holding(self._contents.copy()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    @classmethod
    @outside_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DETACH:  # Autograd does this in every backward.
            return _alias(*args)
        kwargs = kwargs or {}
        with faults.postponed():
            result = _HANDLERS[op](*args, **kwargs) if op in _HANDLERS else NotImplemented
            if result is NotImplemented and torch.is_inference_mode_enabled():
                result = op.decompose(*args, **kwargs)  # Outside this mode, autograd has done so.
            return _run_dense(op, args, kwargs) if result is NotImplemented else result


def _run_dense(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs `op` on dense gradients. One stays dense unless the op is known neither to write to it nor to view it."""
    given = {**dict(zip((argument.name for argument in private.schema_of(op).arguments), args, strict=False)), **kwargs}
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], RowGradient):
        raise NotImplementedError(
            f"{op} would change the shape or the memory of a TableBatchedEmbedding's gradient in place; "
            "use the form that returns a new tensor, or assign to .grad"
        )
    # Collectives, and other libraries' ops, write without saying so in their schemas.
    undeclared = op.namespace != "aten" or op.__name__.startswith(("unsafe_", "_unsafe_view", "set_."))
    views = op.namespace == "aten" and (undeclared or op.is_view)
    aliased = pytree.tree_leaves(
        [given.get(a.name) for a in private.schema_of(op).arguments if a.alias_info or undeclared]
    )
    meets_half = any(getattr(leaf, "dtype", None) == torch.float16 for leaf in pytree.tree_leaves(given))
    kept: dict[int, Tensor] = {}

    def densify(gradient: RowGradient) -> Tensor:
        if any(gradient is other for other in aliased):
            kept[id(dense := gradient._memory(op, lasting=views))] = gradient
            return dense
        gradient._note_dense(op)
        # The gradient of fp16 tables is fp32 only for GradScaler's sake, and a stock optimizer's state is fp16.
        return gradient.to_dense(torch.float16 if gradient._contents.half and meets_half else None)

    specs = {leaf._contents.spec for leaf in pytree.tree_leaves(given) if isinstance(leaf, RowGradient)}
    args, kwargs = pytree.tree_map_only(RowGradient, densify, (args, kwargs))
    results = op(*args, **kwargs)
    for spec in specs:  # Again, since another thread may have looked rows up meanwhile.
        _expect_writes(spec)
    return pytree.tree_map_only(Tensor, lambda result: kept.get(id(result), result), results)


def _expect_writes(spec: str) -> None:
    row_cache.expect_writes(spec)
    observers.expect_writes(spec)


_warned = False


def _warn_dense(use: object) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"{use} turned the gradient of a TableBatchedEmbedding into a dense tensor as large as its tables. That is "
            "right but slow: train the tables with opspack.optim, call opspack.replicate before DDP, and keep them out "
            "of dense regularisers.",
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


def _is_gradient_of(value: Any, spec: str) -> bool:
    return isinstance(value, RowGradient) and value._contents.spec == spec


def _factor(self: Any, value: Any, inverse: bool = False) -> Tensor | None:
    """`value`, or its inverse, as a factor of our own for `self`, if that is lazy and keeps its shape and dtype."""
    if not _is_lazy(self):
        return None
    if not isinstance(value, Tensor):
        if isinstance(value, complex) or (inverse and not value):
            return None
        return torch.full((), 1 / value if inverse else value, dtype=torch.float32, device=self.device)
    if isinstance(value, RowGradient) or value.ndim > 1 or value.numel() != 1 or value.is_complex():
        return None
    factor = value.reshape(()).to(self.device, torch.float32, copy=True)
    return factor.reciprocal_() if inverse else factor


def _scale(inverse: bool, self: Any, value: Any) -> Any:
    factor = _factor(self, value, inverse)
    return NotImplemented if factor is None else self._holding(self._contents.copy().scale_(factor))


def _scale_(inverse: bool, self: Any, value: Any) -> Any:
    if (factor := _factor(self, value, inverse)) is None:
        return NotImplemented
    self._contents.scale_(factor)
    return self


for _inverse, _op, _op_ in (False, aten.mul, aten.mul_), (True, aten.div, aten.div_):
    _handles(_op.Tensor, _op.Scalar)(functools.partial(_scale, _inverse))
    _handles(_op_.Tensor, _op_.Scalar)(functools.partial(_scale_, _inverse))


@_handles(aten.neg.default)
def _neg(self: RowGradient) -> Any:
    if _is_lazy(self):
        return self * -1
    return self._holding(Sum.exposing(self._contents.spec, -self.to_dense()))


def _term(self: Any, other: Any, alpha: Any) -> Sum | None:
    """`alpha * other`, if that can be added to `self` unreduced."""
    fits = isinstance(self, RowGradient) and _is_gradient_of(other, self._contents.spec) and self.device == other.device
    if not fits or not _is_lazy(other) or self.dtype not in FLOATS:
        return None
    if alpha == 1:
        return other._contents.copy()
    return None if (factor := _factor(other, alpha)) is None else other._contents.copy().scale_(factor)


@_handles(aten.add_.Tensor)
def _add_(self: Any, other: Any, alpha: Any = 1) -> Any:
    if (term := _term(self, other, alpha)) is None:
        return NotImplemented
    self._contents.add_(term)
    return self


@_handles(aten.add.Tensor)
def _add(self: Any, other: Any, alpha: Any = 1) -> Any:
    if _is_lazy(self) and (term := _term(self, other, alpha)) is not None:
        result = self._holding(self._contents.copy())
        result._contents.add_(term)
        return result
    dense, gradient = _run_dense(aten.add.Tensor, (self, other), {"alpha": alpha}), self
    gradient = gradient if isinstance(gradient, RowGradient) else other
    if gradient._contents.half and (dense.dtype, dense.shape) == (torch.float32, gradient.shape):
        return gradient._holding(Sum.exposing(gradient._contents.spec, dense))  # It must still fit an fp16 optimizer.
    return dense


@_handles(aten.alias.default)
def _alias(self: RowGradient) -> RowGradient:
    if not torch.is_inference_mode_enabled():
        return type(self)(self._contents, self.dtype)
    with torch.inference_mode(self.is_inference()):  # A view is an inference tensor only if its base is.
        return type(self)(self._contents, self.dtype)


@_handles(aten.view.default)
def _view(self: RowGradient, size: list[int]) -> Any:
    return _alias(self) if list(size) in ([-1], list(self.shape)) else NotImplemented


@_handles(aten._to_copy.default)
def _to_copy(self: RowGradient, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """Parts keep their own dtype, so a cast only relabels. Autograd casts to the weight's `grad_dtype` this way."""
    dtype = dtype or self.dtype
    if not _is_lazy(self) or dtype not in FLOATS or options.get("pin_memory"):
        return NotImplemented
    device = self.device if device is None else torch.empty(0, device=device).device
    return self._holding(self._contents.copy().to(device), dtype)


@_handles(aten.new_empty_strided.default)
def _new_empty(self: RowGradient, size: Any, stride: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """With `copy_`, this is how autograd copies a gradient that a hook or a debugger still refers to."""
    if not _is_lazy(self) or (tuple(size), tuple(stride), device or self.device) != (self.shape, (1,), self.device):
        return NotImplemented
    return self._holding(Sum(self._contents.spec, self.device), dtype) if dtype in (None, *FLOATS) else NotImplemented


@_handles(aten.copy_.default)
def _copy(self: Any, source: Any, non_blocking: bool = False) -> Any:
    if not _is_lazy(self) or (term := _term(self, source, 1)) is None:
        return NotImplemented
    self._contents.zero_()
    self._contents.add_(term)
    return self


@_handles(aten.zero_.default)
def _zero(self: RowGradient) -> RowGradient:
    self._contents.zero_()
    return self


@_handles(aten.record_stream.default)
def _record_stream(self: RowGradient, stream: Any) -> None:
    """Its parts are recorded for each stream as that uses them."""
    if (dense := self._contents.dense) is not None:
        aten.record_stream(dense, stream)


@_handles(aten.linalg_vector_norm.default)
def _norm(self: RowGradient, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not _is_lazy(self) or ord not in NORM_RULES:
        return NotImplemented
    return self._contents.read().norm(float(ord)).to(dtype or self.dtype).reshape((1,) if keepdim else ())


@_handles(aten._foreach_zero_.default)
def _foreach_zero(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.zero_()


@_handles(aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar)
def _foreach_mul(tensors: list[Tensor], factor: Any) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


@_handles(aten._foreach_neg.default)
def _foreach_neg(tensors: list[Tensor]) -> list[Tensor]:
    return [-tensor for tensor in tensors]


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
        private.unscale_(dense, found_inf, inv_scale)


def fit_half_tables(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A hook or a regulariser may leave fp16 tables a plain fp32 gradient, which a stock optimizer cannot take."""
    for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
        for weight in group["params"]:
            if weight.dtype == torch.float16 and (spec := getattr(weight, SPEC_ATTRIBUTE, None)) is not None:
                grad = weight.grad
                if type(grad) is Tensor and grad.dtype == torch.float32 and not (grad.is_sparse or grad.requires_grad):
                    weight.grad = RowGradient(Contents(Sum.exposing(spec, grad.contiguous()), half=True), grad.dtype)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(fit_half_tables)


def _step_fused_half(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A fused stock optimizer unscales in its own kernel, which takes the gradient in the tables' dtype."""
    half = any(isinstance(gradient, RowGradient) and gradient._contents.half for gradient in args[1])
    if not half or args[0][0].dtype != torch.float16:
        return NotImplemented
    if kwargs.get("grad_scale") is not None:
        raise NotImplementedError(
            f"{op} would round the scaled gradient of fp16 tables to fp16; pass fused=False, or use opspack.optim"
        )
    # SGD makes its momentum like the gradient, so in fp32.
    states = [state.half() for state in args[2]]
    op(args[0], [gradient.to_dense().half() for gradient in args[1]], states, *args[3:], **kwargs)
    for state, stepped in zip(args[2], states, strict=True):
        state.copy_(stepped)
    return None


for _packet in aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_:
    for _fused in _packet.default, _packet.tensor_lr:
        _handles(_fused)(functools.partial(_step_fused_half, _fused))
