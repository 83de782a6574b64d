"""What is certain about integers whose values are unknown: interval arithmetic on polynomials.

It only has to be sound. What it cannot decide costs a package one more plan, and perhaps a kernel that is never run.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from opspack.runtime.plans.tape import MEANINGS, C

Term = tuple[tuple[int, ...], int]
"""The sorted numbers of some unknowns, and the factor of their product."""
Polynomial = tuple[Term, ...]
"""Its leading term comes first."""
Range = tuple[int, int]

ANY: Range = -(2**63), 2**63 - 1  # A plan stops at any result beyond this.


def _collected(terms: Iterable[Term]) -> Polynomial:
    factors: Counter[tuple[int, ...]] = Counter()
    for unknowns, factor in terms:
        factors[unknowns] += factor
    return tuple(sorted((term for term in factors.items() if term[1]), key=lambda t: (len(t[0]), t[0]), reverse=True))


def constant(number: int) -> Polynomial:
    return _collected([((), int(number))])


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(x + y)), f * g) for x, f in a for y, g in b)


def _difference(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([*a, *((unknowns, -factor) for unknowns, factor in b)])


def _divided(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division: `q` and `r` with `a = q * b + r`."""
    quotient, remainder = [], []
    while a:
        (unknowns, factor), (wanted, divisor) = a[0], b[0]
        if factor % divisor or Counter(wanted) - Counter(unknowns):
            remainder.append(a[0])
            a = a[1:]
        else:
            quotient.append((tuple((Counter(unknowns) - Counter(wanted)).elements()), factor // divisor))
            a = _difference(a, _product((quotient[-1],), b))
    return _collected(quotient), _collected(remainder)


def _factored(value: Polynomial) -> tuple[int, Polynomial, int]:
    """`(factor, core, offset)`, with the same core for all that differ only by a factor and an offset."""
    terms = [term for term in value if term[0]]
    factor = math.gcd(*(own for _, own in terms)) * (-1 if terms and terms[0][1] < 0 else 1)
    return factor, tuple((unknowns, own // factor) for unknowns, own in terms), dict(value).get((), 0)


def _corners(opcode: int, a: Range, b: Range) -> Range:
    """For an operation that is monotone in each operand."""
    results = [MEANINGS[opcode](x, y) for x in a for y in b]
    return min(results), max(results)


def _meet(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


class Facts:
    """An unknown is an argument, or the result of an operation that no polynomial expresses."""

    def __init__(self) -> None:
        self._unknowns: list[Range | tuple[int, Polynomial, Polynomial]] = []
        self._results: dict[tuple[int, Polynomial, Polynomial], Polynomial] = {}
        self._divides: dict[Polynomial, int] = {}  # What a greatest common divisor is known to divide.
        self._learned: dict[Polynomial, Range] = {}  # Of cores.
        self._excluded: set[tuple[Polynomial, int]] = set()
        self._ranges: dict[int, Range] = {}  # Of unknowns, until more is learned.

    def unknown(self, least: int, most: int, factor: int = 1) -> Polynomial:
        self._unknowns.append((least, most))
        return (((len(self._unknowns) - 1,), factor),)

    def compute(self, opcode: int, a: Polynomial, b: Polynomial) -> Polynomial:
        if (x := self.value(a)) is not None and (y := self.value(b)) is not None:
            return constant(MEANINGS[opcode](x, y))
        y = self.value(b)
        if opcode in (C.kShiftLeft, C.kShiftRight) and y is not None:
            return self.compute(C.kMultiply if opcode == C.kShiftLeft else C.kDivide, a, constant(1 << y))
        if opcode == C.kAdd:
            return _collected([*a, *b])
        if opcode == C.kSubtract:
            return _difference(a, b)
        if opcode == C.kMultiply:
            return _product(a, b)
        if opcode in (C.kDivide, C.kModulo):
            if y == 0:
                raise ZeroDivisionError("integer division by zero")
            quotient, rest = _divided(a, b if y is None else constant(y))
            part = self._result(opcode, rest, b) if rest else ()
            return _collected([*quotient, *part]) if opcode == C.kDivide else part
        if opcode in (C.kMinimum, C.kMaximum):
            least, most = self.range(_difference(a, b))
            if most <= 0 or least >= 0:
                return a if (most <= 0) == (opcode == C.kMinimum) else b
        if opcode in (C.kLess, C.kEqual):
            return self._result(opcode, _difference(a, b), ())
        return self._gcd(a, b) if opcode == C.kGcd else self._result(opcode, a, b)

    def _gcd(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if not (whole := abs(self.value(a) or self._divides.get(a, 0))):
            return self._result(C.kGcd, a, b)
        rest = _collected((unknowns, factor % whole) for unknowns, factor in b)
        if (x := self.value(a)) is not None and (y := self.value(rest)) is not None:
            return constant(math.gcd(x, y))
        if not rest:
            return a
        self._divides[result := self._result(C.kGcd, a, rest)] = whole
        return result

    def _result(self, opcode: int, a: Polynomial, b: Polynomial) -> Polynomial:
        if (key := (opcode, a, b)) not in self._results:
            self._results[key] = (((len(self._unknowns),), 1),)
            self._unknowns.append(key)
        return self._results[key]

    def value(self, value: Polynomial) -> int | None:
        """If there is only one."""
        least, most = self.range(value)
        return least if least == most else None

    def range(self, value: Polynomial) -> Range:
        factor, core, offset = _factored(value)
        least = most = 0
        for unknowns, own in core:
            term = own, own
            for number in unknowns:
                term = _corners(C.kMultiply, term, self._range_of_unknown(number))
            least, most = least + term[0], most + term[1]
        least, most = _meet((least, most), self._learned.get(core, (least, most)))
        least, most = _corners(C.kMultiply, (least, most), (factor, factor))
        return least + offset, most + offset

    def _range_of_unknown(self, number: int) -> Range:
        if number not in self._ranges:
            own = self._unknowns[number]
            found = own if len(own) == 2 else self._range_of_result(*own)
            self._ranges[number] = _meet(_meet(found, ANY), self._learned.get((((number,), 1),), ANY))
        return self._ranges[number]

    def _range_of_result(self, opcode: int, a: Polynomial, b: Polynomial) -> Range:
        x, y = self.range(a), self.range(b)
        if opcode == C.kLess:
            return int(x[1] < 0), int(x[0] < 0)
        if opcode == C.kEqual:
            factor, core, offset = _factored(a)
            never = factor != 0 and (offset % factor != 0 or (core, -offset // factor) in self._excluded)
            return int(x == (0, 0)), int(x[0] <= 0 <= x[1] and not never)
        if opcode in (C.kMinimum, C.kMaximum, C.kScale):
            return _corners(opcode, x, y)
        if opcode == C.kDivide and y[0] >= 0:
            return _corners(opcode, x, (max(y[0], 1), max(y[1], 1)))
        if opcode == C.kModulo and y[0] >= 0:
            return _corners(opcode, x, y) if x[0] == x[1] and 0 < y[0] == y[1] else (0, y[1] - 1)
        if opcode in (C.kShiftLeft, C.kShiftRight):
            return _corners(opcode, x, (min(max(y[0], 0), 64), min(max(y[1], 0), 64)))
        if opcode == C.kBitLength:
            return _corners(opcode, x, y) if x[0] >= 0 else (0, 64)
        if opcode == C.kGcd and x[0] > 0:
            return 1, x[1]
        return (0, ANY[1]) if opcode == C.kGcd or min(x[0], y[0]) >= 0 else ANY

    def choices(self, value: Polynomial, most: int) -> Sequence[int] | None:
        """All values that it may have, unless there are more than `most`."""
        (low, high), (factor, _, _) = self.range(value), _factored(value)
        if (high - low) // abs(factor or 1) >= most:
            return None
        found = range(low, high + 1, abs(factor or 1))
        if value not in self._divides:
            return found
        _, a, b = self._unknowns[value[0][0][0]]  # type: ignore[misc]
        common = math.gcd(*(own for _, own in (*a, *b)))
        return [own for own in found if self._divides[value] % own == 0 and own % common == 0]

    def learn(self, value: Polynomial, outcome: int) -> None:
        """From now on `value` is `outcome`, as is all that follows from a comparison."""
        self._narrow(value, (outcome, outcome))
        (unknowns, factor), *others = value
        own = self._unknowns[unknowns[0]]
        if others or factor != 1 or len(unknowns) != 1 or len(own) == 2:
            return
        opcode, difference, _ = own
        if opcode == C.kLess:
            self._narrow(difference, (2 * ANY[0], -1) if outcome else (0, 2 * ANY[1]))
        elif opcode == C.kEqual and outcome:
            self._narrow(difference, (0, 0))
        elif opcode == C.kEqual:
            factor, core, offset = _factored(difference)
            self._excluded.add((core, -offset // factor))
            least, most = self.range(difference)
            self._narrow(difference, (least + (least == 0), most - (most == 0)))

    def _narrow(self, value: Polynomial, allowed: Range) -> None:
        factor, core, offset = _factored(value)
        least, most = sorted((bound - offset) * (1 if factor > 0 else -1) for bound in allowed)
        own = -(-least // abs(factor)), most // abs(factor)
        self._learned[core] = _meet(own, self._learned.get(core, own))
        self._ranges.clear()
