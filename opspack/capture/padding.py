"""Finds a step whose results or gradients depend on the rows that pad a `Jagged`, as a mean over its values does.

Each op that can reduce over a padded dimension is tried with the padding and without.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opspack.capture.padded_sizes import PaddedSizes, Padding, is_plain
from opspack.meta import tbe_pack
from opspack.runtime import private

_LAST_ROWS = 64  # An op is first tried on so many real rows,
_MOST_ELEMENTS = 2**26  # and if the padding shows there, on all, unless an operand is larger than this.
_PRODUCTS = ("mm", "addmm", "bmm", "mv", "dot")
_AVERAGES = ("mean", "var", "std", "var_mean", "std_mean", "median")  # No mask keeps rows out of these.
_REDUCTIONS = (
    *(*_AVERAGES, "sum", "nansum", "prod", "norm", "linalg_vector_norm", "logsumexp", "native_batch_norm", "bincount"),
    *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "topk", "all", "any", "count_nonzero"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "multi_margin_loss", "nll_loss_forward"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_ON_THE_HOST: dict[str, Callable[..., Any]] = {
    "_softmax": lambda x, dim, _: x.softmax(dim),
    "_safe_softmax": lambda x, dim, *_: x.softmax(dim),
    "_log_softmax": lambda x, dim, _: x.log_softmax(dim),
    "cudnn_batch_norm": torch.native_batch_norm,
    "miopen_batch_norm": torch.native_batch_norm,
}
"""Reductions that the CPU cannot run as a GPU is given them."""


class PaddingReadError(RuntimeError):
    pass


class _Eager:
    """Inside the block, compiled functions run eagerly. torch has one such switch for all threads."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_EAGER = _Eager()


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {own.name: own.default_value for own in private.schema_of(op).arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


class PaddingCheck(private.TorchDispatchMode):
    """Serves one call.

    `reduced` tells whether the step reduced over padding that made no difference, which other weights could change.
    `looked_up` has the path of values whose padding a lookup took for ids.
    """

    supports_higher_order_operators = True

    def __init__(self, sizes: PaddedSizes) -> None:
        super().__init__()
        self._sizes, self.reduced = sizes, False
        self.looked_up: str | None = None

    def run(self, step: Callable[..., Any], *args: Any) -> Any:
        with _EAGER, self:
            return step(*args)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace not in ("aten", "opspack") or not private.pytree.tree_all_only(
            Tensor, is_plain, (args, kwargs)
        ):
            return op(*args, **kwargs)
        name, given = op.overloadpacket.__name__, _by_name(op, args, kwargs)
        if name == "tbe_pack":
            self._note_ids(given["tensors"], given["forms"])
        elif padding := self._read_directly(name, given) or self._reduced_over(name, op, args, kwargs):
            where = " in the backward" * private.in_backward()
            raise PaddingReadError(f"{name.strip('_')}{where} takes in the rows that pad {padding.path}")
        result = NotImplemented
        if torch.is_inference_mode_enabled():  # Composite ops, such as `einsum`, then arrive whole.
            with self:
                result = op.decompose(*args, **kwargs)
        result = op(*args, **kwargs) if result is NotImplemented else result
        self._sizes.follow(name, given, result)
        return result

    def _note_ids(self, tensors: list[Tensor], forms: str) -> None:
        for ids, offsets, _ in tbe_pack.by_input(tensors, tbe_pack.parse(forms)[0]):
            padding = self._sizes.of(*ids.shape[:1])
            if padding and offsets is None and ids[-1].ne(-1).any():
                self.looked_up = padding.path

    def _read_directly(self, name: str, given: dict[str, Any]) -> Padding | None:
        """The padding that an op counts, or attends to with no mask."""
        if name in ("div", "div_") and type(count := given["other"]) in (int, float) and count % 1 == 0:
            padding = self._sizes.of(int(count))
            return padding if count in self._sizes.capacities or given["self"].ndim == 0 else None
        if name.startswith("_scaled_dot_product") and not name.endswith(("backward", "math")):
            masked = given["is_causal"] or any(given.get(key) is not None for key in ("attn_mask", "attn_bias"))
            return None if masked else self._sizes.of(given["key"].shape[-2])
        return None

    def _reduced_over(self, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Padding | None:
        """The padding that changes an op's result."""
        if name not in (*_PRODUCTS, *_REDUCTIONS, *_ON_THE_HOST):
            return None
        if name in ("min", "aminmax") and not args[0].is_floating_point():  # `one_hot` checks its ids so.
            return None
        padding = self._sizes.of(*(args[name == "addmm"].shape[-1:] if name in _PRODUCTS else args[0].shape))
        is_small = all(own.numel() <= _MOST_ELEMENTS for own in args if isinstance(own, Tensor))
        for rows in (_LAST_ROWS, _MOST_ELEMENTS)[: 1 + is_small] if padding else ():
            try:
                padded, real = (
                    self._try(_ON_THE_HOST.get(name, op), args, kwargs, rows, keep) for keep in (True, False)
                )
            except (RuntimeError, IndexError, ValueError):  # It needs more rows than those, or is wrong in any case.
                return None
            consumed = padded.shape == real.shape
            self.reduced |= consumed
            if consumed and name in _AVERAGES:
                break
            same = padded[tuple(map(slice, real.shape))].isclose(real, rtol=1e-9, atol=1e-12)
            if (same | ~real.isfinite()).all():  # A `GradScaler`'s overflow is none of the padding's doing.
                return None
        return padding

    def _try(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any], rows: int, keep_padding: bool) -> Tensor:
        """On the host, where a bad index is only an exception, and in float64, so that rounding shows no difference."""

        def tail(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
                return torch.float64
            if not isinstance(leaf, Tensor):
                return leaf
            for dim, size in enumerate(leaf.shape):
                if padding := self._sizes.of(size):
                    start = max(size - padding.rows - rows, 0)
                    leaf = leaf.narrow(dim, start, size - start - (0 if keep_padding else padding.rows))
            return leaf.to("cpu", tail(leaf.dtype), copy=True)

        with torch.no_grad():
            args, kwargs = private.pytree.tree_map(tail, (args, kwargs))
            return private.pytree.tree_leaves(op(*args, **kwargs))[0]  # type: ignore[no-any-return]
