"""The Python state that a step can reach. A graph freezes it, and so serves only while it stays the same.

The search follows closures, globals, containers and submodules. In a program's own objects it follows the attributes
whose names the step's code uses, so that a trainer's count of steps, which the step never reads, costs no new graph.
"""

import contextlib
import dataclasses
import functools
import operator
import re
import sys
import weakref
from collections import Counter, UserDict, UserList, deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import starmap
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from opspack.capture import bytecode
from opspack.capture.trees import CONSTANTS
from opspack.optim import Combined
from opspack.optim.base import RowOptimizer
from opspack.runtime import private
from opspack.tbe import observers
from opspack.tbe.dynamic.maps import MAPS_ATTRIBUTE
from opspack.tbe.dynamic.ops import follow_writes
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout

Scheduler = torch.optim.lr_scheduler.LRScheduler
_LIBRARIES = sys.stdlib_module_names | {"torch", "opspack", "numpy", "triton"}
_IMPLICIT = ("forward", "backward", "setup_context", "training")
_OPERATOR = re.compile(r"__(?!new|\w*init|del_|repr|str|eq|hash|\w+state|reduce|\w*copy)\w+__")
"""Methods that code calls without naming them, such as `__getattr__`, other than those that make or show an object."""
_TELLING = {"getattr", "vars", "asdict", "embedding_bag"}  # Functions whose use counts as that of an attribute.
_SCHEDULED = {"param_groups": "param_groups", "last_epoch": "last_epoch", "get_last_lr": private.LAST_RATES}
"""The names by which a step reads what a scheduler changes, and the attribute that each gives."""
_STREAMS = ("Random", "RandomState", "Generator", "Queue", "SimpleQueue")
_CALLABLES = (FunctionType, MethodType, BuiltinMethodType, functools.partial, property, staticmethod, classmethod)
_WITHOUT_GRADIENT = ("weight_decay", "momentum", "betas", "max_norm")  # Options that move a row whose gradient is 0.
_MAX_ITEMS = 4096  # A longer list, set or array is data, and only its identity and length count.


def is_library(module: str | None) -> bool:
    package, _, rest = (module or "").partition(".")
    return package in _LIBRARIES and not rest.startswith("demo")


def _has_address(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def is_capturable(trainer: Any) -> bool:
    return isinstance(trainer, RowOptimizer | Combined)


class Place(NamedTuple):
    """An item of a mapping, or else an attribute."""

    holder: Any
    key: str

    def get(self) -> Any:
        with contextlib.suppress(AttributeError, KeyError, ValueError):  # It is empty.
            return self.holder[self.key] if isinstance(self.holder, Mapping) else getattr(self.holder, self.key)

    def add(self, amount: int) -> None:
        (operator.setitem if isinstance(self.holder, Mapping) else setattr)(self.holder, self.key, self.get() + amount)


class Guards:
    """`values` has something to compare for each path that leads from `roots`."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.values: dict[str, Hashable] = {}
        self.tensors: dict[str, Tensor] = {}
        self.trainers: dict[str, Any] = {}  # Optimizers, schedulers and scalers.
        self.iterators: list[str] = []  # Their state cannot be seen.
        self._roots = tuple(roots.values())
        self._counters: dict[tuple[int, str], Place] = {}
        self._contents: dict[str, Any] = {}  # Sets and arrays, which change with no trace.
        # What the code that was found so far uses, and the attributes that it does not.
        self._used, self._called, self._counted = set(_IMPLICIT), set[str](), set[str]()
        self._strings: set[str] = set()
        self._name_parts: tuple[str, ...] = ()
        self._unused: list[tuple[str, str, Place]] = []
        self._seen: dict[int, Any] = {}
        self._opaque: dict[int, Any] = {}  # Only their identity counts.
        self._paths = Counter(list(roots))
        self._classes: set[type] = set()
        # To tell quickly that nothing has changed: where each value was found, and what it was.
        self._items: list[tuple[Any, Any]] = []
        self._attributes: list[tuple[Any, str]] = []
        self._containers: list[Any] = []
        self._queue = deque(roots.items())
        self._last: deque[tuple[str, Any]] = deque()  # So that a parameter is called by its module's name for it.
        while queue := self._queue or self._last:
            while queue:
                self._visit(*queue.popleft())
            waiting, self._unused = self._unused, []
            for attribute in waiting:
                self._when_used(*attribute)
        self.counters = list(self._counters.values())  # Integers that the step adds to.
        self._found, self._lengths = list(self._look()), list(map(len, self._containers))
        self.key = frozenset(self.values.items())
        bags = any(isinstance(own, nn.EmbeddingBag) for own in self._seen.values())
        self.has_stock_bags = bags or "embedding_bag" in self._used | self._called
        self.has_ddp = any(isinstance(own, nn.parallel.DistributedDataParallel) for own in self._seen.values())
        self.reads_gradients = "grad" in self._used
        self.reads_schedule = not _SCHEDULED.keys().isdisjoint(self._used | self._called)
        self._plain = {path: own for path, own in self.tensors.items() if _has_address(own)}
        self.parameters = [own for own in self.tensors.values() if own.is_leaf and own.is_floating_point()]
        self.tables = [own for own in self.tensors.values() if hasattr(own, SPEC_ATTRIBUTE)]
        self._dynamic = [own for own in self.tables if hasattr(own, MAPS_ATTRIBUTE)]

    @property
    def lookups_leave_traces(self) -> bool:
        """Whether a row can change for having been looked up, although its gradient is zero."""
        groups = [
            group for own in self.trainers.values() if isinstance(own, RowOptimizer) for group in own.param_groups
        ]
        return bool(self._dynamic) or any(group.get(option) for group in groups for option in _WITHOUT_GRADIENT)

    def _of_tensors(self, device: torch.device) -> dict[str, Hashable]:
        """A kernel is given the value of a number on the host, and not its address."""
        plain = self._plain
        beside = [path for path, own in plain.items() if own.is_cpu] if device.type != "cpu" else ()
        return {
            "the memory of a tensor": tuple(map(Tensor.data_ptr, plain.values())),
            "requires_grad": tuple(own.requires_grad for own in self.parameters),
            **{f"the value of {path}": observers.outside_version(plain[path]) for path in beside},
            **{path: frozenset(own) if isinstance(own, set) else own.tobytes() for path, own in self._contents.items()},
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
                and all(type(own.get()) is int for own in self.counters)
            )
        return False

    def _unique(self, path: str) -> str:
        """Another function may have a variable of the same name."""
        self._paths[path] += 1
        return f"{path} ({self._paths[path]})" if self._paths[path] > 1 else path

    def _follow(self, path: str, value: Any) -> None:
        self._queue.append((self._unique(path), value))

    def _watch(self, path: str, place: Place, counted: bool = False) -> None:
        holder, key = place
        if counted and type(place.get()) is int and (isinstance(holder, dict) or not isinstance(holder, Mapping)):
            self._counters[id(holder), key], self.values[f"the counter {path}"] = place, id(holder)
        elif isinstance(holder, Mapping):
            self._follow(path, holder[key])
            self._items.append(place)
        else:
            with contextlib.suppress(AttributeError, ValueError):  # It is empty.
                self._follow(path, getattr(holder, key))
                self._attributes.append(place)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, CONSTANTS):
            self.values[path] = repr(value)
            if isinstance(value, str):
                self._strings.add(value)
            return
        if id(value) in self._opaque:
            self.values[path] = id(value)
            return
        is_container = isinstance(value, dict | list | tuple | deque)
        identity = id(value.__code__ if isinstance(value, FunctionType) else value)
        self.values[path] = (type(value).__name__, len(value)) if is_container else identity
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors[path] = value
            for name in private.TENSOR_HOOKS if value.requires_grad else ():
                self._watch(f"the hooks of {path}", Place(value, name))
        elif isinstance(value, set | np.ndarray):
            if (len(value) if isinstance(value, set) else value.size) <= _MAX_ITEMS:
                self._contents[f"the content of {path}"] = value
        elif is_container:
            self._visit_container(path, value)
        elif isinstance(value, torch.optim.Optimizer | Scheduler | torch.amp.GradScaler):
            self._visit_trainer(path, value)
        elif isinstance(value, Iterator) or type(value).__name__ in _STREAMS:
            self.iterators.append(path)
        elif isinstance(value, _CALLABLES):
            self._visit_callable(path, value)
        elif isinstance(value, weakref.ref):
            self._follow(path, value())
        else:
            self._visit_object(path, value)

    def _visit_container(self, path: str, value: Any, names: bool = False) -> None:
        self._containers.append(value)
        if len(value) > _MAX_ITEMS and not names:
            self.values[path] = id(value), len(value)
            return
        for number, key in enumerate(value if isinstance(value, dict) else range(len(value))):
            self._items.append((value, key))
            step = f".{key}" if names else f"[{key if isinstance(key, CONSTANTS) else number!r}]"
            self._follow(path + step, value[key])
        if isinstance(value, dict) and not is_library(type(value).__module__):
            self._visit_object(path, value)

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
            self._follow(f"{path}.{name}", getattr(trainer, name, None))
        for name, attribute in _SCHEDULED.items():
            if attribute in vars(trainer):
                self._when_used(name, path, Place(vars(trainer), attribute))
        if "state" in vars(trainer) and not is_capturable(trainer):  # Loading a checkpoint replaces it.
            self._opaque[id(trainer.state)] = trainer.state
            self._when_used("state", path, Place(vars(trainer), "state"))
        if is_capturable(trainer):  # Its hooks, and a subclass's code, run in the graph.
            for name in private.STEP_HOOKS:
                self._watch(f"the hooks of {path}", Place(trainer, name))
            if not is_library(type(trainer).__module__):
                self._visit_object(path, trainer)

    def _visit_callable(self, path: str, value: Any) -> None:
        for name in "__self__", "__func__", "__wrapped__", "func", "fget":
            if (inner := getattr(value, name, None)) is not None:
                self._follow("self" if name == "__self__" else path, inner)
        if isinstance(value, functools.partial):
            self._follow(f"{path}.args", (*value.args, value.keywords))
        if not isinstance(value, FunctionType) or is_library(value.__globals__.get("__name__")):
            return
        names = bytecode.names_in(value.__code__)
        self._used |= names.attributes | (names.globals | names.methods) & _TELLING
        self._called |= names.methods
        self._counted |= {name for kind, name in names.counted if kind == "attribute"}
        self._strings |= names.strings
        if "getattr" in names.globals:
            self._name_parts += tuple(names.strings)
        free = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        for name, cell in free.items():
            self._watch(name, Place(cell, "cell_contents"), ("cell", name) in names.counted)
        for name in sorted(names.globals & value.__globals__.keys()):
            self._watch(name, Place(value.__globals__, name), ("global", name) in names.counted)
        self._containers.append(value.__globals__)  # The step may make one.
        self._follow(f"{path}'s defaults", (value.__defaults__, value.__kwdefaults__))

    def _when_used(self, name: str, path: str, place: Place) -> None:
        """`optimizer.step()` is no use of a number that is named `step`."""
        if name in self._counted:
            self._watch(f"{path}.{place.key}", place, counted=True)
        if (
            name in self._used
            or (name in self._called and not isinstance(place.get(), CONSTANTS))
            or ("getattr" in self._used and name in self._strings)
            or name.startswith(self._name_parts)
            or name.endswith(self._name_parts)
        ):
            self._watch(f"{path}.{place.key}", place)
        elif name not in self._counted or (id(place.holder), place.key) in self._counters:
            self._unused.append((name, path, place))

    def _visit_object(self, path: str, value: Any) -> None:
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        own = [kind for kind in kinds if not is_library(kind.__module__)]
        state = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        if isinstance(value, ModuleType) and is_library(value.__name__):
            return
        self._containers.append(state)
        names, read = list(state), ["__wrapped__", *(["data"] if isinstance(value, UserDict | UserList) else [])]
        if isinstance(value, nn.Module):
            for members in private.members(value):
                self._visit_container(path, members, names=True)
            names = [name for name in names if name not in private.MODULE_INTERNALS]
            if any(issubclass(kind, nn.Module) and kind is not nn.Module and kind not in own for kind in kinds):
                read += [name for name in names if not name.startswith("_")]  # A library may read any of its options.
        for name in names:
            if name in read:
                self._watch(f"{path}.{name}", Place(state, name))
            else:
                self._when_used(name, path, Place(state, name))
        if dataclasses.is_dataclass(value) or kinds[0].__name__.endswith("Namespace"):
            for name in names:
                for function in "vars", "asdict":
                    self._when_used(function, path, Place(state, name))
        for kind in own:
            is_new = kind not in self._classes
            self._classes.add(kind)
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType):
                    self._when_used(name, path, Place(value, name))
                elif is_new and isinstance(member, FunctionType) and _OPERATOR.fullmatch(name):
                    self._watch(f"{kind.__name__}.{name}", Place(vars(kind), name))
                elif is_new:
                    self._when_used(name, kind.__name__, Place(vars(kind), name))
