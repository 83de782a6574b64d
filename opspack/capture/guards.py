"""The Python state that a step can reach. A graph freezes it, and so serves only while it stays the same.

The search follows closures, globals, containers and submodules. In a program's own objects it follows the attributes
whose names the step's code uses, so that a trainer's count of steps, which the step never reads, costs no new graph.
"""

import contextlib
import functools
import operator
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import starmap
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from opspack.capture import bytecode
from opspack.capture.trees import CONSTANTS
from opspack.optim.base import RowOptimizer
from opspack.runtime import private
from opspack.tbe import observers
from opspack.tbe.dynamic.maps import MAPS_ATTRIBUTE
from opspack.tbe.dynamic.ops import follow_writes
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout

Scheduler = torch.optim.lr_scheduler.LRScheduler
_LIBRARIES = sys.stdlib_module_names | {"torch", "opspack", "numpy", "triton"}
_IMPLICIT = ("forward", "backward", "__call__", "__getitem__", "training")
_GENERATORS = ("Random", "RandomState", "Generator")
_CALLABLES = (FunctionType, MethodType, BuiltinMethodType, functools.partial, property, staticmethod, classmethod)
_MAX_ITEMS = 4096  # A longer list is data, and only its identity and length count.


def is_library(module: str | None) -> bool:
    package, _, rest = (module or "").partition(".")
    return package in _LIBRARIES and not rest.startswith("demo")


def _has_address(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


class Guards:
    """`values` has something to compare for each path that leads from `roots` and is not among the `counters`."""

    def __init__(self, roots: Mapping[str, Any], counters: Collection[str]) -> None:
        self.values: dict[str, Hashable] = {}
        self.tensors: dict[str, Tensor] = {}
        self.trainers: dict[str, Any] = {}  # Optimizers, schedulers and scalers.
        self.iterators: list[str] = []  # Their state cannot be seen.
        self._roots, self._counters = tuple(roots.values()), counters
        self._variables: dict[str, tuple[str, str]] = {}  # For `a.b[0]`, the name `b` and the path `a.b`.
        self._used: set[str] = set(_IMPLICIT)
        self._read: set[str] = set()
        self._unused: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._seen: dict[int, Any] = {}
        self._paths = Counter(list(roots))
        self._classes: set[type] = set()
        # To tell quickly that nothing has changed: where each value was found, and what it was.
        self._items: list[tuple[Any, Any]] = []
        self._attributes: list[tuple[Any, str]] = []
        self._containers: list[Any] = []
        self._queue = deque(roots.items())
        self._last: deque[tuple[str, Any]] = deque()  # So that a parameter is called by its module's name for it.
        while queue := self._queue or self._last:
            self._visit(*queue.popleft())
        self._found, self._lengths = list(self._look()), list(map(len, self._containers))
        self.key = frozenset(self.values.items())
        bags = any(isinstance(own, nn.EmbeddingBag) for own in self._seen.values())
        self.has_stock_bags = bags or "embedding_bag" in self._used
        self._plain = {path: own for path, own in self.tensors.items() if _has_address(own)}
        self.parameters = [own for own in self.tensors.values() if own.is_leaf and own.is_floating_point()]
        self.tables = [own for own in self.tensors.values() if hasattr(own, SPEC_ATTRIBUTE)]
        self._dynamic = [own for own in self.tables if hasattr(own, MAPS_ATTRIBUTE)]

    def _of_tensors(self, device: torch.device) -> dict[str, Hashable]:
        """A kernel is given the value of a number on the host, and not its address."""
        plain = self._plain
        beside = [path for path, own in plain.items() if own.is_cpu] if device.type != "cpu" else ()
        return {
            "the memory of a tensor": tuple(map(Tensor.data_ptr, plain.values())),
            "requires_grad": tuple(own.requires_grad for own in self.parameters),
            **{f"the value of {path}": observers.outside_version(plain[path]) for path in beside},
        }

    def state(self, device: torch.device) -> dict[str, Hashable]:
        """All that a replay would fail to change."""
        return self.values | self._of_tensors(device)

    def moving(self, device: torch.device) -> dict[str, Hashable]:
        """What else chooses a graph, and can change while `hold` stays true."""
        for weight in self._dynamic:  # A replay would not notice a write to its ids.
            follow_writes(getattr(weight, MAPS_ATTRIBUTE), Layout.of(getattr(weight, SPEC_ATTRIBUTE)))
        ours = [own for own in self.trainers.values() if isinstance(own, RowOptimizer)]
        return {
            **self._of_tensors(device),
            "which parameters have a gradient": tuple(own.grad is None for own in self.parameters),
            "an optimizer's option": tuple(optimizer._before_replay() for optimizer in ours),
            "a RowTracker": tuple(id(own) for weight in self.tables for own in observers.following(weight)),
            "the mode of autograd": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            "autocast": (torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)),
            "a switch of torch": (
                torch.are_deterministic_algorithms_enabled(),
                torch.backends.cuda.matmul.fp32_precision,
            ),
        }

    def _look(self) -> Iterator[Any]:
        yield from starmap(operator.getitem, self._items)
        yield from starmap(getattr, self._attributes)

    def hold(self, roots: Collection[Any]) -> bool:
        """Whether a search from `roots` would find the same objects again."""
        with contextlib.suppress(LookupError, AttributeError, ValueError):
            return (
                len(roots) == len(self._roots)
                and all(map(operator.is_, roots, self._roots))
                and list(map(len, self._containers)) == self._lengths
                and all(map(operator.is_, self._look(), self._found))
            )
        return False

    def counter_at(self, path: str) -> str:
        """The path of the variable that `path` is or lies in, if the step only adds to it and it holds no tensor."""
        name, variable = self._variables.get(path, ("", ""))
        holds_tensors = any(own.startswith(f"{variable}[") or own == variable for own in self.tensors)
        return "" if name in self._read or name in _IMPLICIT or holds_tensors else variable

    def _follow(self, path: str, value: Any, variable: tuple[str, str] | None) -> bool:
        self._paths[path] += 1
        if self._paths[path] > 1:  # Such as another function's variable of the same name.
            path = f"{path} ({self._paths[path]})"
        if path in self._counters:
            return False
        if variable is not None:
            self._variables[path] = (variable[0], path) if not variable[1] else variable
        self._queue.append((path, value))
        return True

    def _variable(self, path: str, holder: Any, name: str) -> None:
        if self._follow(path, holder[name], (name, "")):
            self._items.append((holder, name))

    def _slot(self, path: str, holder: Any, attribute: str, name: str) -> None:
        with contextlib.suppress(AttributeError, ValueError):  # It is empty.
            if self._follow(path, getattr(holder, attribute), (name, "")):
                self._attributes.append((holder, attribute))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, CONSTANTS):
            self.values[path] = repr(value)
            return
        is_container = isinstance(value, dict | list | tuple | set | deque)
        identity = id(value.__code__ if isinstance(value, FunctionType) else value)
        self.values[path] = (type(value).__name__, len(value)) if is_container else identity
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors[path] = value
        elif is_container:
            self._visit_container(path, value)
        elif isinstance(value, torch.optim.Optimizer | Scheduler | torch.amp.GradScaler):
            self._visit_trainer(path, value)
        elif isinstance(value, Iterator) or type(value).__name__ in _GENERATORS:
            self.iterators.append(path)
        elif isinstance(value, _CALLABLES):
            self._visit_callable(path, value)
        else:
            self._visit_object(path, value)

    def _visit_container(self, path: str, value: Any, names: bool = False) -> None:
        self._containers.append(value)
        if isinstance(value, set) or (len(value) > _MAX_ITEMS and not names):
            self.values[path] = id(value), len(value)
            return
        for number, key in enumerate(value if isinstance(value, dict) else range(len(value))):
            self._items.append((value, key))
            step = f".{key}" if names else f"[{key if isinstance(key, CONSTANTS) else number!r}]"
            self._follow(path + step, value[key], None if names else self._variables.get(path))

    def _visit_trainer(self, path: str, trainer: Any) -> None:
        """Their options count only if the step itself looks at them."""
        self.trainers[path] = trainer
        groups = getattr(trainer, "param_groups", ())
        if "param_groups" in vars(trainer):
            self._items.append((vars(trainer), "param_groups"))
            self._containers.append(groups)
        for number, group in enumerate(groups):
            self._items.append((group, "params"))
            self._last.append((f"{path}.param_groups[{number}]['params']", group["params"]))
        for name in "optimizer", "optimizers":
            self._follow(f"{path}.{name}", getattr(trainer, name, None), None)
        for name in vars(trainer).keys() & {"param_groups", "last_epoch", private.LAST_RATES}:
            self._when_used("get_last_lr" if name == private.LAST_RATES else name, path, (vars(trainer), name))

    def _visit_callable(self, path: str, value: Any) -> None:
        for name in "__self__", "__func__", "__wrapped__", "func", "fget":
            if (inner := getattr(value, name, None)) is not None:
                self._follow("self" if name == "__self__" else path, inner, None)
        if isinstance(value, functools.partial):
            self._follow(f"{path}.args", (*value.args, value.keywords), None)
        if not isinstance(value, FunctionType) or is_library(value.__globals__.get("__name__")):
            return
        used, read = bytecode.names_in(value.__code__)
        self._read |= read
        for name in sorted(used - self._used):
            self._used.add(name)
            for waiting in self._unused.pop(name, ()):
                self._when_used(name, *waiting)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            self._slot(name, cell, "cell_contents", name)
        for name in sorted(used & value.__globals__.keys()):
            self._variable(name, value.__globals__, name)
        self._follow(f"{path}'s defaults", (value.__defaults__, value.__kwdefaults__), None)

    def _when_used(self, name: str, path: str, place: tuple[Any, str]) -> None:
        holder, key = place
        if name not in self._used:
            self._unused[name].append((path, place))
        elif isinstance(holder, Mapping):
            self._variable(f"{path}.{key}", holder, key)
        else:
            self._slot(f"{path}.{key}", holder, key, key)

    def _visit_object(self, path: str, value: Any) -> None:
        kinds = [kind for kind in (value if isinstance(value, type) else type(value)).__mro__ if kind is not nn.Module]
        own = [kind for kind in kinds if not is_library(kind.__module__)]
        state = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            for members in private.members(value):
                self._visit_container(path, members, names=True)
            if len(own) + 1 < len(kinds):  # A library's code may read any of its options.
                for name in [name for name in state if not name.startswith("_")]:
                    self._read.add(name)
                    self._variable(f"{path}.{name}", state, name)
                state = {}
            else:
                state = {name: None for name in state if name not in private.MODULE_INTERNALS}
        elif isinstance(value, ModuleType):
            state = {} if is_library(value.__name__) else state
        elif not (own or kinds[0].__name__.endswith("Namespace")):
            self._follow(path, state.get("__wrapped__"), None)
            return
        if state and not isinstance(value, ModuleType):
            self._containers.append(vars(value))
        for name in list(state):
            self._when_used(name, path, (vars(value), name))
        for kind in own:
            is_new = kind not in self._classes
            self._classes.add(kind)
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType):
                    self._when_used(name, path, (value, name))
                elif is_new:
                    self._when_used(name, kind.__name__, (vars(kind), name))
