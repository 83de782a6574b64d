"""Records every plan of a launcher, by symbolic execution: a guard that could go either way is taken both ways."""

import bisect
import re
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opspack.runtime import descriptors, faults
from opspack.runtime.plans import ranges, recorder
from opspack.runtime.plans.shadow import Memory, Shadow
from opspack.runtime.plans.tape import Binary, C, Declined, Symbol, Tape, current

ALIGNMENT = 16  # As `kAlignment` of `csrc/serving/caller.h`.
_MOST_PATHS, _MOST_CHOICES, _MOST_THREADS = 4096, 64, 2**16
_ARGUMENT_ERRORS = (ValueError, IndexError, RuntimeError)
_GAP = re.compile("\0(\\d+)\0")

Message = list[str | int]
"""Text with gaps, which are the places of numbers in some array."""


def with_gaps(text: str) -> Message:
    return [int(part) if number % 2 else part for number, part in enumerate(_GAP.split(text))]


def gap(place: int) -> str:
    return f"\0{place}\0"


@dataclass
class Links:
    """What portable plans refer to. They know kernels and descriptors by their numbers."""

    kernels: dict[Binary, int] = field(default_factory=dict)
    descriptors: dict[tuple[torch.device, bytes], int] = field(default_factory=dict)
    fault_codes: set[range] = field(default_factory=set)


class Path(NamedTuple):
    plan: list[int]
    error: Message
    """What the launcher raises, if anything, with registers in the gaps."""


class Explorer(Tape):
    """One way through a launcher. At its open guards it takes the `outcomes`, and then the first that it can."""

    is_portable, _scale = True, C.kPackageScale

    def __init__(self, links: Links, outcomes: Sequence[int]) -> None:
        super().__init__()
        self.others: list[list[int]] = []  # The outcomes of the ways that branch off.
        self._links, self._outcomes, self._taken = links, outcomes, list[int]()
        self._facts, self._values = ranges.Facts(), dict[int, ranges.Polynomial]()
        self._sizes: dict[Hashable, Symbol] = {}
        self._addresses = sorted(descriptors.KNOWN)

    def _unknown(self, symbol: Symbol, least: int, most: int, factor: int = 1) -> Symbol:
        if symbol.register not in self._values:
            self._values[symbol.register] = self._facts.unknown(least, most, factor)
        return symbol

    def _address(self, symbol: Symbol) -> Symbol:
        return self._unknown(symbol, 0, ranges.ANY[1] // ALIGNMENT, ALIGNMENT)

    def tensor(self, dtype: torch.dtype, device: torch.device, shape: Sequence[Hashable]) -> Shadow:
        """The next argument, contiguous and aligned. A size is an int, or a name for all sizes that are equal to it."""
        if self.input_tensors == C.kMaxTensors * self._scale or len(shape) > C.kMaxDims:
            raise Declined("too many tensors or dimensions")
        memory = Memory(self, self.input_tensors, self._address(self.argument(0)), dtype, device)
        self.input_tensors += 1
        sizes = []
        for size in shape:
            own, _stride = self._unknown(self.argument(0), 0, ranges.ANY[1]), self.argument(0)
            sizes.append(size if isinstance(size, int) else self._sizes.setdefault(size, own))
        return Shadow.of(memory, sizes, None, True)

    def integer(self) -> Symbol:
        """The next argument."""
        return self._unknown(self.argument(0), *ranges.ANY)

    def emit(self, opcode: int, a: int, b: int, value: int, late: bool = False) -> Symbol:
        if opcode == C.kConstant:
            return self._constant(a)
        result = super().emit(opcode, a, b, 0, late)
        if opcode == C.kThreads:
            return self._unknown(result, 1, _MOST_THREADS)
        return self._address(result) if opcode == C.kFaultRecord else result

    def _constant(self, number: int) -> Symbol:
        """Launchers keep addresses and fault codes in caches, as plain ints, so those are known by their values."""
        if len(self._addresses) != len(descriptors.KNOWN):
            self._addresses = sorted(descriptors.KNOWN)
        words, known = (number, 0), self._links.descriptors
        if before := bisect.bisect_right(self._addresses, number):
            descriptor = descriptors.KNOWN[start := self._addresses[before - 1]]
            if number - start < max(len(descriptor[1]), 1):
                words = known.setdefault(descriptor, len(known)), number - start + 1
        self._links.fault_codes.add(faults.codes_beside(number))
        result = super().emit(C.kConstant, *words, number)
        if words[1]:
            return self._unknown(result, 1, ranges.ANY[1])
        self._values[result.register] = ranges.constant(number)
        return result

    def compute(self, opcode: int, a: Symbol, b: Symbol) -> Any:
        value = self._facts.compute(opcode, self._values[a.register], self._values[b.register])
        if (certain := self._facts.value(value)) is not None:
            return certain
        result = self.emit(opcode, a.register, b.register, 0, a.late or b.late)
        self._values[result.register] = value
        return result

    def guard(self, symbol: Symbol | int) -> int:
        if not isinstance(symbol, Symbol):
            return symbol
        choices = self._facts.choices(value := self._values[symbol.register], _MOST_CHOICES)
        if choices is None:
            raise Declined("its kernel is compiled for a size that is dynamic here; export that size as a constant")
        if not choices:
            raise _Impossible
        if len(choices) == 1:
            return choices[0]
        if len(self._taken) < len(self._outcomes):
            outcome = self._outcomes[len(self._taken)]
        else:
            outcome = choices[0]
            self.others += [[*self._taken, other] for other in choices[1:]]
        self._taken.append(outcome)
        self._facts.learn(value, outcome)
        self.emit(C.kGuard, symbol.register, outcome, 0, symbol.late)
        return outcome

    def allocate(self, kind: tuple[int, int, int], sizes: Sequence[Any]) -> tuple[int, Symbol]:
        number, address = super().allocate(kind, sizes)
        return number, self._address(address)

    def spell(self, symbol: Symbol) -> str:
        return gap(symbol.register)

    def link(self, binary: Binary) -> int:
        return self._links.kernels.setdefault(binary, len(self._links.kernels))

    def raising(self) -> bytes:
        """The plan so far, without its steps."""
        self._steps.clear()
        return self.finish(C.kNothing)


class _Impossible(Exception):
    """The guards so far contradict each other."""


def _walk(links: Links, launch: Callable[[Explorer], Any]) -> Iterator[Path]:
    pending: list[list[int]] = [[]]
    for _ in range(_MOST_PATHS):
        if not pending:
            return
        tape, path = Explorer(links, pending.pop()), None
        try:
            current.tape = tape
            with recorder.NoRealTensors():
                path = recorder.finish(tape, launch(tape)), Message()
        except _Impossible:
            pass
        except _ARGUMENT_ERRORS as error:
            if type(error) not in _ARGUMENT_ERRORS:  # Such as a compiler's.
                raise
            path = tape.raising(), with_gaps(str(error))
        finally:
            current.tape = None
        pending += tape.others
        if path:
            yield Path(array("q", path[0]).tolist(), path[1])
    raise Declined(f"it has over {_MOST_PATHS} plans; export more of its sizes as constants")


def explore(links: Links, launch: Callable[[Explorer], Any]) -> list[Path]:
    """`launch` asks the tape for the arguments, and calls the launcher. One path holds for any of their sizes."""
    paths = sorted(_walk(links, launch), key=lambda path: bool(path.error))
    if paths[0].error:
        raise Declined("".join(part if isinstance(part, str) else "?" for part in paths[0].error))
    return paths
