"""Finds a step whose results depend on the rows that pad a `Jagged`, as a mean over its values does.

For one call each `Jagged` is padded to a prime that divides no other size in sight. A dimension whose size is a
multiple of it then ends in padding, however the step has reshaped or joined its rows. Each op that can reduce over a
dimension is tried on the last rows of such operands, with the padding and without.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opspack.capture.batch import Batch
from opspack.capture.guards import Guards
from opspack.runtime import private

_REAL_ROWS = 64  # That an op is tried on.
_PRODUCTS = ("mm", "addmm", "bmm", "mv", "dot", "matmul")
_AVERAGES = ("mean", "var", "std", "var_mean", "std_mean", "median")  # No mask keeps rows out of these.
_REDUCTIONS = (
    *(*_AVERAGES, "sum", "nansum", "nanmean", "prod", "norm", "linalg_vector_norm"),
    *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "topk", "all", "any", "count_nonzero"),
    *("bincount", "logsumexp", "softmax", "log_softmax", "batch_norm", "native_batch_norm"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "multi_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy_loss", "nll_loss_forward"),
)
_ON_THE_HOST: dict[str, Callable[..., Any]] = {
    "_softmax": lambda x, dim, _: x.softmax(dim),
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


def _unusual_primes(start: int) -> Iterator[int]:
    """Programs have sizes such as 13, 101 and 127 of their own."""
    for n in itertools.count(max(start, 50)):
        if n % 10 in (3, 7) and n % 32 not in (1, 31) and all(n % d for d in range(2, math.isqrt(n) + 1)):
            yield n


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


class PaddingCheck(private.TorchDispatchMode):
    """Serves one call, whose batch is padded to `capacities`.

    `reduced` tells whether the step reduced over padding that made no difference, which other weights could change.
    """

    supports_higher_order_operators = True

    def __init__(self, batch: Batch, guards: Guards) -> None:
        super().__init__()
        self.reduced = False
        tensors = [*guards.tensors.values(), *(batch.leaves[at] for at in batch.tensors)]
        taken = {size for tensor in filter(_is_plain, tensors) for size in tensor.shape}
        taken |= {len(batch.leaves[first + 1]) - 1 for first in batch.jagged}
        numbers, paths = {*guards.values.values(), *batch.signature}, batch.paths()
        primes: dict[int, int] = {}
        self._padding: dict[int, tuple[int, str]] = {}  # For each prime, the rows that it adds and to what.
        for first, length in zip(batch.jagged, batch.lengths, strict=True):
            if length not in primes:  # Values of one length may meet in an elementwise op.
                free = (n for n in _unusual_primes(length + 1) if all(size % n for size in taken if size))
                primes[length] = prime = next(n for n in free if str(n) not in numbers)
                self._padding[prime] = prime - length, paths[first]
                taken.add(prime)
        self.capacities = tuple(primes[length] for length in batch.lengths)

    def run(self, step: Callable[..., Any], *args: Any) -> Any:
        with _EAGER, self:
            return step(*args)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # If the forward keeps the padding out of the loss, its gradient is zero.
        if op.namespace == "aten" and not private.in_backward() and (path := self._read_by(op, args, kwargs)):
            raise PaddingReadError(f"{op.overloadpacket.__name__.strip('_')} takes in the rows that pad {path}")
        return op(*args, **kwargs)

    def _padding_in(self, size: Any) -> tuple[int, str] | None:
        if type(size) is not int or not size:
            return None
        return next((padding for prime, padding in self._padding.items() if size % prime == 0), None)

    def _read_by(self, op: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        """The path of the values whose padding changes this op's result."""
        name = op.overloadpacket.__name__
        if name in ("div", "div_"):  # By `len(values)`.
            return self._padding[args[1]][1] if type(args[1]) is int and args[1] in self._padding else None
        if name not in (*_PRODUCTS, *_REDUCTIONS, *_ON_THE_HOST):
            return None
        tensors = [own for own in private.pytree.tree_leaves((args, kwargs)) if isinstance(own, Tensor)]
        if not all(map(_is_plain, tensors)):
            return None
        sizes = args[name == "addmm"].shape[-1:] if name in _PRODUCTS else args[0].shape
        if not (padding := next(filter(None, map(self._padding_in, sizes)), None)):
            return None
        try:
            padded, real = (self._try(_ON_THE_HOST.get(name, op), args, kwargs, keep) for keep in (True, False))
        except (RuntimeError, IndexError, ValueError):  # It needs more rows than those, or is wrong in any case.
            return None
        if padded.shape == real.shape:
            self.reduced = True
            if name in _AVERAGES:
                return padding[1]
        same = torch.allclose(padded[tuple(map(slice, real.shape))], real, rtol=1e-9, atol=1e-12, equal_nan=True)
        return None if same else padding[1]

    def _try(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any], keep_padding: bool) -> Tensor:
        """On the host, where a bad index is only an exception, and in float64, so that rounding shows no difference."""

        def tail(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
                return torch.float64
            if not isinstance(leaf, Tensor):
                return leaf
            for dim, size in enumerate(leaf.shape):
                if padding := self._padding_in(size):
                    start = max(size - padding[0] - _REAL_ROWS, 0)
                    leaf = leaf.narrow(dim, start, size - start - (0 if keep_padding else padding[0]))
            return leaf.to("cpu", tail(leaf.dtype), copy=True)

        with torch.no_grad():
            args, kwargs = private.pytree.tree_map(tail, (args, kwargs))
            return private.pytree.tree_leaves(op(*args, **kwargs))[0]  # type: ignore[no-any-return]
