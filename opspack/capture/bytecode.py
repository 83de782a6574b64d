"""The names that a function's code uses."""

import dis
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_SWAPS = ("SWAP", "ROT_TWO", "EXTENDED_ARG")


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # Without those that are only counted, or only called.
    methods: frozenset[str]
    counted: frozenset[tuple[str, str]]  # The kind and name of each that is only added to, as in `calls += 1`.
    strings: frozenset[str]  # `getattr` may be given them.


def _constants(value: Any) -> Iterator[Any]:
    """Those of inner functions too."""
    yield value
    if isinstance(value, CodeType | tuple | frozenset):
        for inner in value.co_consts if isinstance(value, CodeType) else value:
            yield from _constants(inner)


def _kind(instruction: dis.Instruction) -> str:
    name = instruction.opname
    if name == "LOAD_METHOD" or (name == "LOAD_ATTR" and sys.version_info >= (3, 12) and (instruction.arg or 0) & 1):
        return "method"
    if name.endswith(("_GLOBAL", "LOAD_NAME")):
        return "global"
    return "cell" if name.endswith("DEREF") else "attribute" if name.endswith("_ATTR") else ""


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    constants = list(_constants(code))
    uses: Counter[tuple[str, str]] = Counter()
    for inner in (own for own in constants if isinstance(own, CodeType)):
        adds = False
        for instruction in (own for own in dis.get_instructions(inner) if own.opname not in _SWAPS):
            if kind := _kind(instruction):  # The store of a `+=` cancels its load.
                uses[kind, instruction.argval] += -1 if adds and instruction.opname.startswith("STORE") else 1
            adds = instruction.argrepr == "+=" or instruction.opname == "INPLACE_ADD"
    return Names(
        globals=frozenset(name for kind, name in uses if kind == "global"),
        attributes=frozenset(name for kind, name in +uses if kind == "attribute"),
        methods=frozenset(name for kind, name in uses if kind == "method"),
        counted=frozenset(own for own, count in uses.items() if count == 0),
        strings=frozenset(own for own in constants if isinstance(own, str) and own.isidentifier()),
    )
