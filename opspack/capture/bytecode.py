"""The names that a function's code uses."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_NAME")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_SUBSCRIPTING = ("COPY", "DUP_TOP_TWO", "BINARY_SUBSCR")


class Names(NamedTuple):
    used: frozenset[str]
    read: frozenset[str]  # Without those that are only counters, as in `calls += 1` or `sizes.append(n)`.


def _only_counts(following: Sequence[dis.Instruction]) -> bool:
    if following and following[0].argval == "append":
        return True
    after_constant = False
    for instruction in following:
        if instruction.argrepr == "+=" or instruction.opname == "INPLACE_ADD":
            return after_constant
        after_constant = instruction.opname in _CONSTANTS
        if not (after_constant or instruction.opname in _SUBSCRIPTING or instruction.argrepr == "[]"):
            break
    return False


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Variables and attributes, those of inner functions, and strings, which `getattr` may be given."""
    instructions = list(dis.get_instructions(code))
    read = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    used = {*code.co_names, *code.co_freevars, *read}
    for at, instruction in enumerate(instructions, 1):
        if instruction.opname in _LOADS and not _only_counts(instructions[at : at + 8]):
            read.add(instruction.argval)
    for inner in (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        used |= inner.used
        read |= inner.read
    return Names(frozenset(used), frozenset(read))
