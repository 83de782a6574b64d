"""`Shadow`, the tensor that a launcher gets while its plan is recorded."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.runtime import private
from opspack.runtime.integers import maximum
from opspack.runtime.plans import runner
from opspack.runtime.plans.tape import C, Refusal, Tape

_NOTHING = torch.empty(0, device="meta")


class Shape(tuple[Any, ...]):
    """As `torch.Size`."""

    def __getitem__(self, index: Any) -> Any:
        return Shape(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def numel(self) -> Any:
        return math.prod(self)


class Memory(NamedTuple):
    """An argument or an allocation."""

    tape: Tape
    number: int
    address: Any
    dtype: torch.dtype
    device: torch.device


def _packed_strides(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(maximum(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]


def _sizes(given: tuple[Any, ...]) -> Sequence[Any]:
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given


class Shadow(Tensor):
    """It has no data. These methods are all that a plan can hold; the recorder refuses any other use of a tensor.

    They are those of `Tensor`, and `mypy` need not compare their signatures.
    """

    shape: Any = ()
    memory: Memory
    whole = False  # It is all of a new allocation, and so may be a result.
    _offset: Any
    _strides: Sequence[Any] | None  # None until they are needed, if it is contiguous and ours.
    _contiguous: bool | None  # None if only guards could tell.

    @staticmethod
    def of(
        memory: Memory, shape: Sequence[Any], strides: Sequence[Any] | None, contiguous: bool | None, offset: Any = 0
    ) -> "Shadow":
        self = private.make_subclass(Shadow, _NOTHING)
        self.memory, self.shape, self._offset = memory, Shape(shape), offset
        self._strides, self._contiguous = strides, contiguous
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shadow({list(self.shape)}, {self.dtype}, {self.device})"

    dtype: Any = property(lambda self: self.memory.dtype)
    device: Any = property(lambda self: self.memory.device)
    is_cpu: Any = property(lambda self: self.device.type == "cpu")
    is_cuda: Any = property(lambda self: self.device.type == "cuda")
    ndim: Any = property(lambda self: len(self.shape))
    itemsize: Any = property(lambda self: self.dtype.itemsize)
    nbytes: Any = property(lambda self: self.numel() * self.dtype.itemsize)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return self.shape.numel()

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def data_ptr(self) -> Any:
        if type(self._offset) is int and self._offset == 0:
            return self.memory.address
        return self.memory.address + self._offset * self.dtype.itemsize if self.numel() else 0

    def stride(self, dim: int | None = None) -> Any:  # type: ignore[override]
        if self._strides is None:
            self._strides = _packed_strides(self.shape)
        return tuple(self._strides) if dim is None else self._strides[dim]

    def is_contiguous(self) -> bool:  # type: ignore[override]
        if self._contiguous is None:
            pairs = zip(self.shape, self.stride(), _packed_strides(self.shape), strict=True)
            self._contiguous = self.numel() == 0 or all(stride == own or size == 1 for size, stride, own in pairs)
        return self._contiguous

    # Views.

    def detach(self) -> "Shadow":
        return self

    def view(self, *shape: Any) -> "Shadow":  # type: ignore[override]
        """Of a contiguous tensor, with every size given."""
        sizes = _sizes(shape)
        if not self.is_contiguous() or any(size < 0 for size in sizes) or math.prod(sizes) != self.numel():
            raise Refusal("a view of a tensor that is not contiguous, or with a size left out")
        return Shadow.of(self.memory, sizes, None, True, self._offset)

    def narrow(self, dim: int, start: Any, length: Any) -> "Shadow":  # type: ignore[override]
        if start < 0 or length < 0 or start + length > self.shape[dim]:
            raise Refusal("narrowing past an end")
        shape = list(self.shape)
        shape[dim], contiguous = length, True if dim == 0 and self._contiguous else None
        return Shadow.of(self.memory, shape, self.stride(), contiguous, self._offset + start * self.stride(dim))

    @property
    def mT(self) -> "Shadow":  # type: ignore[override]
        shape, strides = ([*own[:-2], own[-1], own[-2]] for own in (self.shape, self.stride()))
        return Shadow.of(self.memory, shape, strides, None, self._offset)

    # Allocations.

    def new_empty(self, *shape: Any, dtype: Any = None, device: Any = None) -> "Shadow":  # type: ignore[override]
        tape, sizes = self.memory.tape, _sizes(shape)
        dtype, device = dtype or self.dtype, self.device if device is None else device
        result = Shadow.of(
            Memory(tape, *tape.allocate(runner.numbers_of(dtype, device), sizes), dtype, device), sizes, None, True
        )
        result.whole = True
        return result

    def new_zeros(self, *shape: Any, dtype: Any = None) -> "Shadow":  # type: ignore[override]
        return self.new_empty(*shape, dtype=dtype).zero_()

    def new_full(self, shape: Sequence[Any], value: Any, *, dtype: Any = None) -> "Shadow":  # type: ignore[override]
        return self.new_empty(shape, dtype=dtype).fill_(value)

    def contiguous(self) -> "Shadow":  # type: ignore[override]
        return self if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def to(self, dtype: torch.dtype) -> "Shadow":  # type: ignore[override]
        """torch would keep the strides of some tensors that are not contiguous."""
        if dtype == self.dtype:
            return self
        if not isinstance(dtype, torch.dtype) or not (self.ndim == 1 or self.is_contiguous()):
            raise Refusal("a move, or a conversion of a tensor that is not contiguous")
        return self.new_empty(self.shape, dtype=dtype).copy_(self)

    def float(self) -> "Shadow":
        return self.to(torch.float32)

    # Writes.

    def _words(self) -> list[int]:
        tape = self.memory.tape
        offset = tape.symbol(self._offset).register
        return [self.memory.number, offset, *tape.registers(self.shape), *tape.registers(self.stride())]

    def copy_(self, source: Tensor) -> "Shadow":  # type: ignore[override]
        if not isinstance(source, Shadow) or source.shape != self.shape:
            raise Refusal("a copy from a real tensor, or from another shape")
        self.memory.tape.step(C.kCopy, *self._words(), *source._words())
        return self

    def zero_(self) -> "Shadow":
        self.memory.tape.step(C.kZero, *self._words())
        return self

    def fill_(self, value: Any) -> "Shadow":
        """With an integer that a double can hold."""
        tape = self.memory.tape
        if not -(2**53) <= value <= 2**53:
            raise Refusal("a fill with too large a number")
        tape.step(C.kFill, *self._words(), tape.symbol(value).register)
        return self
