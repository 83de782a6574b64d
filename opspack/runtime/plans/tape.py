"""Writes down a plan, in the words that `csrc/runtime/plan.h` reads."""

import math
import operator
import struct
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from opspack.runtime.sources import constants

C = constants("runtime/plan.h")


def _scale(count: int, bits: int) -> int:
    return int(count * struct.unpack("d", struct.pack("q", bits))[0])


MEANINGS: dict[int, Callable[[int, int], int]] = {
    C.kAdd: operator.add,
    C.kSubtract: operator.sub,
    C.kMultiply: operator.mul,
    C.kDivide: operator.floordiv,
    C.kModulo: operator.mod,
    C.kMinimum: min,
    C.kMaximum: max,
    C.kLess: operator.lt,
    C.kEqual: operator.eq,
    C.kShiftLeft: operator.lshift,
    C.kShiftRight: operator.rshift,
    C.kOr: operator.or_,
    C.kAnd: operator.and_,
    C.kGcd: math.gcd,
    C.kBitLength: lambda a, _: a.bit_length(),
    C.kScale: _scale,
}


class Binary(NamedTuple):
    """A compiled kernel."""

    image: bytes
    name: str
    on_gpu: bool
    shared_bytes: int = 0


class Refusal(Exception):
    """A launcher has done something that no plan can hold."""


class Declined(Refusal):
    """It has said so itself, or met a limit. Any other refusal is an oversight, which the differential tests find."""


def apply(opcode: int, a: Any, b: Any) -> Any:
    """An integer operation, which is written down if either operand is a `Symbol`."""
    if type(a) is not Symbol and type(b) is not Symbol:
        return MEANINGS[opcode](a, b)
    tape = (a if type(a) is Symbol else b).tape
    if not (isinstance(a, Symbol | int) and isinstance(b, Symbol | int)):
        raise Refusal(f"arithmetic on a {type(a).__name__} and a {type(b).__name__}")
    return tape.compute(opcode, tape.symbol(a), tape.symbol(b))


def _both_ways(opcode: int) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return lambda a, b: apply(opcode, a, b), lambda a, b: apply(opcode, b, a)


class Symbol:
    """An integer of a launcher that is being recorded, with the `value` that it has this time.

    Arithmetic gives another. A comparison gives a bool, and a guard that it comes out the same. Whatever would let the
    value escape, such as `range`, `len` or a hash, is refused: `integers.pin` does that openly.
    """

    __slots__ = "late", "register", "tape", "value"

    def __init__(self, tape: "Tape", register: int, value: int, late: bool) -> None:
        self.tape, self.register, self.value = tape, register, value
        self.late = late  # It depends on the address of an allocation.

    __add__, __radd__ = _both_ways(C.kAdd)
    __sub__, __rsub__ = _both_ways(C.kSubtract)
    __mul__, __rmul__ = _both_ways(C.kMultiply)
    __floordiv__, __rfloordiv__ = _both_ways(C.kDivide)
    __mod__, __rmod__ = _both_ways(C.kModulo)
    __lshift__, __rlshift__ = _both_ways(C.kShiftLeft)
    __rshift__, __rrshift__ = _both_ways(C.kShiftRight)
    __or__, __ror__ = _both_ways(C.kOr)
    __and__, __rand__ = _both_ways(C.kAnd)

    def __neg__(self) -> "Symbol":
        return 0 - self

    def bit_length(self) -> "Symbol":
        return apply(C.kBitLength, self, 0)

    def __lt__(self, other: Any) -> bool:
        return bool(self.tape.guard(apply(C.kLess, self, other)))

    def __gt__(self, other: Any) -> bool:
        return bool(self.tape.guard(apply(C.kLess, other, self)))

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return other is self or (other is not None and bool(self.tape.guard(apply(C.kEqual, self, other))))

    def __bool__(self) -> bool:
        return self != 0

    def _escape(self, *_: object) -> NoReturn:
        raise Refusal("a size or an address was used as a plain int")

    __index__ = __int__ = __float__ = __hash__ = _escape  # type: ignore[assignment]

    def __str__(self, *_: object) -> str:
        return self.tape.spell(self) if self.tape.is_portable else self._escape()

    __format__ = __str__

    def __repr__(self) -> str:
        return self.tape.spell(self)


def _counted(items: Sequence[Iterable[int]]) -> list[int]:
    return [len(items), *(word for item in items for word in item)]


class Tape:
    """Tensors are numbered too: first the arguments, and then the allocations."""

    is_portable = False
    """Whether the plan is for a package. That has no launcher to fall back on, and other addresses."""
    _scale = 1  # Of the limits.

    def __init__(self) -> None:
        self._registers = self._inputs = self.input_tensors = 0
        self._code: dict[bool, list[tuple[int, ...]]] = {False: [], True: []}  # Before and after the allocations.
        self._known: dict[tuple[int, int, int], Symbol] = {}
        self._allocations: list[list[int]] = []
        self._steps: list[list[int]] = []

    def _new(self, value: int, late: bool) -> Symbol:
        if self._registers == C.kMaxRegisters * self._scale or not -(2**63) <= value < 2**63:
            raise Declined("too many integers, or too large a one")
        self._registers += 1
        return Symbol(self, self._registers - 1, int(value), late)

    def argument(self, value: int) -> Symbol:
        """All of these come before anything else."""
        self._inputs += 1
        return self._new(value, False)

    def emit(self, opcode: int, a: int, b: int, value: int, late: bool = False) -> Symbol:
        if (key := (opcode, a, b)) not in self._known:
            result = self._known[key] = self._new(value, late)
            self._code[late].append((opcode, result.register, a, b))
        return self._known[key]

    def compute(self, opcode: int, a: Symbol, b: Symbol) -> Any:
        return self.emit(opcode, a.register, b.register, MEANINGS[opcode](a.value, b.value), a.late or b.late)

    def spell(self, symbol: Symbol) -> str:
        return f"Symbol({symbol.value})"

    def link(self, binary: Binary) -> int:
        """The number by which a portable plan knows a kernel."""
        raise NotImplementedError

    def symbol(self, number: Any) -> Symbol:
        if type(number) is not Symbol:
            return self.emit(C.kConstant, operator.index(number), 0, number)
        if number.tape is not self:
            raise Refusal("an integer was kept from another recording")
        return number

    def guard(self, symbol: Symbol) -> int:
        """The plan holds only where `symbol` has its present value, which this returns."""
        self.emit(C.kGuard, symbol.register, symbol.value, 0, symbol.late)
        return symbol.value

    def registers(self, numbers: Iterable[Any]) -> list[int]:
        return _counted([(self.symbol(number).register,) for number in numbers])

    def allocate(self, kind: tuple[int, int, int], sizes: Sequence[Any]) -> tuple[int, Symbol]:
        """`kind` has torch's numbers for the dtype, the device's type and its index. Gives a tensor and its address."""
        number, symbols = self.input_tensors + len(self._allocations), [self.symbol(size) for size in sizes]
        if number >= C.kMaxTensors * self._scale or len(sizes) > C.kMaxDims or any(size.late for size in symbols):
            raise Declined("too many tensors or dimensions, or a size that depends on an allocation's address")
        # It is aligned, and far from any other. torch gives an empty tensor no memory.
        address = self._new((number + 1) << 54 if all(size.value for size in symbols) else 0, True)
        self._allocations.append([*kind, address.register, *self.registers(symbols)])
        return number, address

    def step(self, kind: int, *words: int) -> None:
        self._steps.append([kind, *words])

    def finish(self, returns: int, results: Sequence[int] = ()) -> bytes:
        """`results` are tensors. A refusal keeps only the guards that led to it."""
        later: list[Sequence[Iterable[int]]] = [self._allocations, self._code[True], self._steps]
        lists = [self._code[False], *(() if returns == C.kRefusal else items for items in later)]
        words = [self._inputs, self.input_tensors, *(word for items in lists for word in _counted(items)), returns]
        return array("q", [*words, len(results), *(number - self.input_tensors for number in results)]).tobytes()


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()
"""Its `tape` is the one that this thread is recording on, if any."""


def refuse(reason: str) -> None:
    """Makes the launcher that is being recorded, if one is, run directly for all arguments that come this way."""
    if current.tape is not None:
        raise Declined(reason)
