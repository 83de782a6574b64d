"""`planned`, which makes a launcher record its plans and run them."""

import collections
import functools
import itertools
import traceback
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opspack.runtime import private
from opspack.runtime.plans import runner
from opspack.runtime.plans.shadow import Memory, Shadow
from opspack.runtime.plans.tape import C, Declined, Refusal, Tape, current

P = ParamSpec("P")
R = TypeVar("R")

_tables = itertools.count()

recorded: collections.Counter[str] = collections.Counter()
"""For each launcher, how many plans it has recorded."""
oversights: dict[str, str] = {}
"""For each launcher that has been refused without declining, the traceback of the last time."""


class NoRealTensors(TorchFunctionMode):
    """A real tensor, or its address, would be frozen into the plan."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not private.pytree.tree_any_only(Tensor, lambda _: True, (args, kwargs)):
            result = function(*args, **(kwargs or {}))
            if not isinstance(result, Tensor):
                return result
        raise Refusal(f"a call of {torch.overrides.resolve_name(function) or function}")


def _shadow(tape: Tape, value: Any) -> Any:
    """In the order in which `Arguments` of `runner.cpp` fills registers."""
    if isinstance(value, Tensor):
        memory = Memory(tape, tape.input_tensors, tape.argument(value.data_ptr()), value.dtype, value.device)
        tape.input_tensors += 1
        pairs = [tuple(map(tape.argument, pair)) for pair in zip(value.shape, value.stride(), strict=True)]
        return Shadow.of(memory, [size for size, _ in pairs], [stride for _, stride in pairs], value.is_contiguous())
    if isinstance(value, list | tuple):
        return [_shadow(tape, item) for item in value]
    return tape.argument(value) if type(value) is int else value


def finish(tape: Tape, result: Any) -> bytes:
    if result is None:
        return tape.finish(C.kNothing)
    results = result if isinstance(result, list | tuple) else [result]
    numbers = [item.memory.number for item in results if isinstance(item, Shadow) and item.whole]
    if len(set(numbers)) != len(results):
        raise Refusal("a result that is not a new tensor")
    return tape.finish({list: C.kList, Shadow: C.kTensor}.get(type(result), C.kTuple), numbers)


class Planned(Generic[P, R]):
    """A launcher that runs from a plan where it has one. Call it with positional arguments.

    It must be a pure function of them: no other state may change what it does, and it may change nothing but tensors.
    Plans take plain tensors, numbers, strings, dtypes, `None` and lists of them. With anything else it runs directly.
    Nothing here involves autograd or raises a tensor's version.
    """

    def __init__(self, launcher: Callable[P, R]) -> None:
        self.directly: Callable[..., R] = launcher
        self.table, self._name = next(_tables), f"{launcher.__module__}.{launcher.__name__}"
        functools.update_wrapper(self, launcher)

    def __call__(self, *args: P.args, **_: P.kwargs) -> R:
        result: R = runner.run(self.table, args)
        if type(result) is not runner.Miss:
            return result
        miss, result = result, self.directly(*args)  # First, since it raises the errors and compiles the kernels.
        if miss is runner.UNKNOWN:
            self._record(args)
        elif miss is runner.UNUSUAL and not runner.is_loaded():
            runner.load()
        return result

    def _record(self, args: tuple[Any, ...]) -> None:
        shadows = _shadow(tape := Tape(), args)
        try:
            current.tape = tape
            with NoRealTensors():
                plan = finish(tape, self.directly(*shadows))
            recorded[self._name] += 1
        except Exception as reason:  # It has just run on real tensors, so it only cannot run on shadows.
            plan = tape.finish(C.kRefusal)
            if not isinstance(reason, Declined):
                oversights[self._name] = traceback.format_exc()
        finally:
            current.tape = None
        runner.add(self.table, args, plan)


planned = Planned
