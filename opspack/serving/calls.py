"""A package's calls: each use of an op, with its constant arguments bound, and with every plan that it can need."""

import functools
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.runtime import faults
from opspack.runtime.operators import LAUNCHERS
from opspack.runtime.plans import explorer
from opspack.runtime.plans.tape import Refusal
from opspack.runtime.private import pytree
from opspack.runtime.sources import CompilerMissingError, constants
from opspack.serving import machine, signatures
from opspack.serving.signatures import Wanted

_CALL_BITS = constants("serving/package.h").kCallBits
_POSITION, _VALUE = 731_908_254_617, 908_254_617_731  # They stand in for a fault's numbers, to find their places.


class Slot(NamedTuple):
    """An argument that a call gets each time: a table, a tensor or a size, by its number among those."""

    kind: str
    number: int


class Call(NamedTuple):
    name: str
    arguments: Sequence[Any]
    """The op's, with `Slot`s among them."""
    tables: Sequence[Wanted]
    tensors: Sequence[Wanted]
    written: int = 0
    """So many of the first tensors."""
    sizes: int = 0
    op: Any = None

    def bound(self, **given: Sequence[Any]) -> Any:
        def fill(leaf: Any) -> Any:
            return given[leaf.kind][leaf.number] if isinstance(leaf, Slot) else leaf

        return pytree.tree_map(fill, list(self.arguments), is_leaf=lambda own: isinstance(own, Slot))


class Calls:
    def __init__(self) -> None:
        self.id = secrets.randbits(62 - _CALL_BITS) + 1
        self.links = explorer.Links()
        self.all: list[Call] = []
        self.described: list[dict[str, Any]] = []
        _register_fakes()
        _packaging[self.id] = self

    def add(self, call: Call) -> int:
        """Records its plans, which compiles their kernels, and gives its number."""
        if (launcher := LAUNCHERS[call.name]) is None:
            raise refusal(call.name, "it waits for the device, since the size of its result is in the data")

        def launch(tape: explorer.Explorer) -> Any:
            tables, tensors = ([tape.tensor(*own[1:]) for own in wanted] for wanted in (call.tables, call.tensors))
            sizes = [tape.integer() for _ in range(call.sizes)]
            return launcher(*call.bound(table=tables, tensor=tensors, size=sizes))

        try:
            paths = explorer.explore(self.links, launch)
        except (Refusal, CompilerMissingError) as reason:
            raise refusal(call.name, f"no plan can hold it here ({reason})") from reason
        self.all.append(call)
        self.described.append(
            {
                "name": call.name,
                "tables": [table.name for table in call.tables],
                "signature": signatures.describe(call.tensors),
                "written": call.written,
                "paths": [path._asdict() for path in paths],
            }
        )
        return len(self.all) - 1

    def id_of(self, number: int) -> int:
        return self.id << _CALL_BITS | number

    def fault_messages(self) -> dict[int, explorer.Message]:
        """For each code that a kernel may report, its words, with gaps for the position and the value."""
        messages = {}
        for code in sorted(code for codes in self.links.fault_codes for code in codes):
            text = str(faults.describe(code, _POSITION, _VALUE))
            for place, number in enumerate((_POSITION, _VALUE)):
                text = text.replace(str(number), explorer.gap(place))
            messages[code] = explorer.with_gaps(text)
        return messages


def refusal(op: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"{op} cannot be packaged: {reason}. Keep it out of the program, or serve from Python.")


_packaging: weakref.WeakValueDictionary[int, Calls] = weakref.WeakValueDictionary()


def _fake_call(tensors: list[Tensor], sizes: list[Any]) -> list[Tensor]:
    package, number = divmod(sizes[-1], 1 << _CALL_BITS)
    call = _packaging[package].all[number]
    tables = [torch.empty(own.shape, dtype=own.dtype, device=own.device) for own in call.tables]  # type: ignore[arg-type]
    return pytree.tree_leaves(call.op(*call.bound(table=tables, tensor=tensors, size=sizes)))


@functools.cache
def _register_fakes() -> None:
    machine.library()
    torch.library.register_fake("opspack_package::call", _fake_call)
    torch.library.register_fake("opspack_package::call_", lambda written, tensors, sizes: None)
