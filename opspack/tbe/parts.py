"""The value of a `RowGradient`: a sum of parts, one for each lookup that backward has passed through."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import graphs, private
from opspack.runtime.dispatch import type_of
from opspack.tbe import marking, ops, ownership
from opspack.tbe.kernels.records import Sorted
from opspack.tbe.layout import Layout

CLAMPED: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
"""The specs of tables that an optimizer trains with `max_gradient`, which needs their parts, by its state."""

_FREE_PASSES = 4  # So many additions never reduce a sum, however small its tables.
_PART_BYTES = 2048  # About what the objects of a part take.


class Part(NamedTuple):
    """The `gradient` argument of the ops. Nothing writes to these tensors, so parts may be shared."""

    output_grad: Tensor
    lookups: tuple[Tensor, ...]
    factor: Tensor | None = None

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Part":
        return cls(tensors[0], tuple(tensors[1:4]), *tensors[4:])

    def tensors(self) -> list[Tensor]:
        return [self.output_grad, *self.lookups, *([] if self.factor is None else [self.factor])]

    def unscaled(self) -> "Part":
        """The same value, with the factor in its output gradient."""
        return self if self.factor is None else Part(self.output_grad.float() * self.factor, self.lookups)

    def clamped(self, limit: float) -> "Part":
        return Part(self.unscaled().output_grad.clamp(-limit, limit), self.lookups)

    def folded(self) -> list[Tensor]:
        """The sorted lookups, with the factor in their scales."""
        entries, scales, segments = self.lookups
        if self.factor is not None:
            scales = scales * self.factor if scales.numel() else self.factor.repeat(entries.shape[0])
        return [entries, scales, segments]


class Sum:
    """Holds parts, or else a dense tensor.

    The dense tensor is *exposed* if a program may hold it or a view of it. Otherwise it is our own reduction of parts
    that had outgrown the tables: it is fp32, and `touched` flags the rows that were looked up.
    """

    dense: Tensor | None = None
    touched: Tensor | None = None
    pinned = False  # A CUDA graph has the address of `dense`.
    _borrowed_in: int | None = None  # The capture, or 0, in which a compiled graph returned the parts.
    _stream: int | None = None  # The one stream that its tensors were made and used on, or -1 if there are several.
    _passes = _bytes = 0

    def __init__(self, spec: str, device: torch.device, parts: Iterable[Part] = ()) -> None:
        self.spec, self.device, self.parts = spec, device, list(parts)
        if type_of(device) == "cuda" and self.parts and type(self.parts[0].output_grad) is Tensor:
            self._stream = private.raw_stream(device.index)

    @classmethod
    def exposing(cls, spec: str, dense: Tensor) -> "Sum":
        self = cls(spec, dense.device)
        self.dense = dense
        return self

    @classmethod
    def borrowing(cls, spec: str, device: torch.device, parts: list[Part]) -> "Sum":
        """Of a compiled graph's outputs, which may share memory with others. They are judged when first used."""
        self = cls(spec, device, parts)
        self._borrowed_in = graphs.capture_id(device)
        return self

    @property
    def exposed(self) -> bool:
        return self.dense is not None and self.touched is None

    @property
    def empty(self) -> bool:
        return self.dense is None and not self.parts

    def tensors(self) -> list[Tensor]:
        own = [tensor for tensor in (self.dense, self.touched) if tensor is not None]
        return own + [tensor for part in self.parts for tensor in part.tensors()]

    def use(self) -> "Sum":
        """Comes before any work on its tensors. Backward's stream made them, and could reuse them once freed."""
        if self._borrowed_in is not None:
            self._secure()
        if self._stream is not None and self._stream != private.raw_stream(self.device.index):
            stream, self._stream = torch.cuda.current_stream(self.device), -1
            for tensor in self.tensors():
                tensor.record_stream(stream)
        return self

    def _secure(self) -> None:
        borrowed_in, self._borrowed_in = self._borrowed_in, None
        if borrowed_in == graphs.capture_id(self.device):
            aliases = [[tensor.detach() for tensor in part.tensors()] for part in self.parts]
            self.parts = []
            self.parts = [Part.of([t if ownership.is_alone(t) else t.clone() for t in part]) for part in aliases]

    def copy(self, deep: bool = False) -> "Sum":
        """The same value, which later changes to this sum leave alone. With `deep`, so does a graph's replay."""
        parts = [Part.of([tensor.clone() for tensor in part.tensors()]) for part in self.parts] if deep else self.parts
        other = Sum(self.spec, self.device, parts)
        other._stream, other._passes, other._bytes = self._stream, self._passes, self._bytes
        if self.dense is not None:
            with torch.inference_mode(False):
                other.dense, other.touched = self.dense.clone(), None if self.touched is None else self.touched.clone()
        return other

    def scale_(self, factor: Tensor) -> "Sum":
        """By an fp32 scalar that nothing changes later. Parts leave the product to the update kernel."""
        if self.dense is not None:
            self.dense.mul_(factor)
        products = {id(part.factor): part.factor for part in self.parts}
        products = {key: factor if old is None else old * factor for key, old in products.items()}
        self.parts = [part._replace(factor=products[id(part.factor)]) for part in self.parts]
        return self

    def add_(self, other: "Sum") -> "Sum":
        """It takes `other` over, which must be a copy."""
        if other._stream is not None:
            self._stream = other._stream if self._stream in (None, other._stream) else -1
        if self.dense is None and other.dense is not None:
            self.dense, self.touched = other.dense, other.touched
        elif self.dense is not None and other.dense is not None:
            self.dense.add_(other.dense)
            self.touched = None if self.touched is None or other.touched is None else self.touched | other.touched
        if self.dense is None:
            self.parts, self._passes = self.parts + other.parts, self._passes + 1
        else:
            parts, self.parts = self.parts + other.parts, []
            self._reduce(parts)
        return self

    def bound(self, added: "Sum") -> None:
        """Reduces the parts if, with those just `added`, they have outgrown the tables, as when nothing ever steps."""
        self._bytes += _size(added.parts)
        outgrown = self.parts and self._passes > _FREE_PASSES and self._bytes > 4 * Layout.of(self.spec).numel
        if outgrown and self.spec not in CLAMPED.values() and not Layout.of(self.spec).dynamic:
            self.reduce_()

    def reduce_(self) -> "Sum":
        """Of a sum that holds only parts."""
        layout, reduced = Layout.of(self.spec), Sum(self.spec, self.device)
        with torch.inference_mode(False):
            reduced.dense = torch.zeros(layout.numel, dtype=torch.float32, device=self.device)
            reduced.touched = torch.zeros(layout.total_rows, dtype=torch.bool, device=self.device)
        reduced._reduce(self.parts)
        self.dense, self.touched, self.parts = reduced.dense, reduced.touched, []
        return self

    def with_parts(self, parts: list[Part]) -> "Sum":
        """A sum of other parts, which counts as many passes towards `bound`."""
        other = Sum(self.spec, self.device, parts)
        other._passes, other._bytes = self._passes, _size(parts)
        return other

    def _reduce(self, parts: list[Part]) -> None:
        assert self.dense is not None
        for part in parts:
            ops.add_gradient(self.dense, part.tensors(), self.spec)
            if self.touched is not None:
                marking.mark_rows_(self.touched, Sorted(*part.lookups), self.spec)

    def merged(self) -> list[Tensor] | None:
        """All parts as one `gradient` argument, or `None` if there are none."""
        parts = self.parts
        if len(parts) < 2:
            return parts[0].tensors() if parts else None
        layout = Layout.of(self.spec)
        # A factor that all parts share, such as a loss scale, stays one number.
        factor = parts[0].factor if all(part.factor is parts[0].factor for part in parts) else None
        bare = parts if factor is None else [part._replace(factor=None) for part in parts]
        lookups = _merge(bare, len(layout.feature_tables) if layout.pooled else 1)
        merged = Part(torch.cat([part.output_grad for part in parts]), tuple(lookups), factor)
        if self.parts is parts:  # Or another thread's backward has added to them meanwhile.
            self.parts = [merged]
        return merged.tensors()

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        """A new tensor."""
        if self.dense is not None:
            return self.dense.to(dtype, copy=True)
        dense = torch.zeros(Layout.of(self.spec).numel, dtype=dtype, device=self.device)
        if gradient := self.merged():
            ops.add_gradient(dense, gradient, self.spec)
        return dense

    def norm(self, order: float) -> Tensor:
        if self.dense is not None:
            return torch.linalg.vector_norm(self.dense.float(), order)
        gradient = self.merged()
        return ops.norm(gradient, self.spec, order) if gradient else torch.zeros((), device=self.device)

    def to(self, device: torch.device) -> "Sum":
        """Of a copy, which it uses up."""
        if device == self.device:
            return self
        other = Sum(self.spec, device, [Part.of([t.to(device) for t in part.tensors()]) for part in self.parts])
        other.dense, other.touched = (None if t is None else t.to(device) for t in (self.dense, self.touched))
        return other


def _size(parts: list[Part]) -> int:
    return sum(_PART_BYTES + sum(tensor.nbytes for tensor in part.tensors()) for part in parts)


def _merge(parts: list[Part], sources_per_row: int) -> list[Tensor]:
    if len(parts) == 1:
        return parts[0].folded()
    first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    shift = sources_per_row * sum(part.output_grad.shape[0] for part in first)
    return list(ops.merge(_merge(first, sources_per_row), _merge(second, sources_per_row), shift))
