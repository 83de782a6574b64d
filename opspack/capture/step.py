"""`graphed`."""

import functools
import inspect
import operator
import threading
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from opspack.capture.batch import Batch, Capacities
from opspack.capture.gpu import Gpu
from opspack.capture.guards import Guards, is_library
from opspack.capture.host_calls import HostCalls
from opspack.capture.inputs import Inputs
from opspack.capture.padded_sizes import PaddedSizes
from opspack.capture.padding import PaddingCheck, PaddingReadError
from opspack.capture.recording import Gradients, Recording
from opspack.capture.rehearsal import Rehearsal
from opspack.capture.trees import Tree
from opspack.runtime import faults, private
from opspack.runtime.sources import CompilerMissingError

P = ParamSpec("P")
R = TypeVar("R")

MAX_GRAPHS = 16
WARM_UPS = 2
_REMEMBERED = 64  # Kinds of call that are counted towards a capture.
_PATIENCE = 16  # Calls in a row, each of a new kind, before a warning.
_MASK_IT = (
    "Pool with a jagged op, or mask the rows from offsets[-1] on, sum, and divide by offsets[-1]. Mask a divisor or a "
    "logarithm's input too. If the result does not matter, pass check_padding=False."
)
_CURES = (
    "A step must not wait for the GPU or copy from the host, as item(), print(), a boolean index or torch.tensor() "
    "does; do that outside it, on its results or its arguments.",
    "A loss or an output from outside the step still holds the autograd graph of a parameter; del it, or detach() it.",
)

_Key = tuple[Hashable, tuple[Hashable, ...], Capacities, frozenset[tuple[str, Hashable]], tuple[Any, ...]]


def graphed(
    step: Callable[P, R], optimizers: Iterable[torch.optim.Optimizer] = (), *, check_padding: bool = True
) -> Callable[P, R]:
    """Runs a whole training or serving step from a CUDA graph, although its batches differ in size.

    Each call is one step, with the results of the plain loop. The values and weights of each `Jagged` among the
    arguments are padded with zeros beyond its last offset. Other shapes, numbers among the arguments, and the Python
    state that the step can reach, such as `train()` and `eval()`, choose the graph. On the CPU it pads and calls.

    Args:
        step: a function, a method or a module, eager or compiled. Its arguments and results may be nested.
        optimizers: those that it steps. Their options may change between calls.
        check_padding: whether to refuse a step whose results depend on the padding. The call that checks is eager.
    """
    if not callable(step):
        raise TypeError(f"step must be a function or a module, got {type(step).__name__}; pass it without calling it")
    listed: list[Any] = [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else list(optimizers)
    if wrong := [type(own).__name__ for own in listed if not isinstance(own, torch.optim.Optimizer)]:
        raise TypeError(f"optimizers must hold Optimizers, got {wrong[0]}; leave it out, since the step finds it")
    return _Graphed(step, listed, check_padding)


def _trim(entries: OrderedDict[Any, Any], limit: int) -> None:
    while len(entries) > limit:
        entries.popitem(last=False)


class _Methods(dict[Hashable, Any]):
    """The graphed methods of an object, which it holds so that their graphs go when it does. Its copies get none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


class _Graphed(Generic[P, R]):
    def __init__(self, step: Callable[P, R], optimizers: list[torch.optim.Optimizer], check_padding: bool) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._optimizers, self._checks_padding = step, optimizers, check_padding
        self._checked: dict[Hashable, bool] = {}  # For each kind of call that has passed, whether that is final.
        self._names = _parameter_names(step)
        self._lock, self._calls = threading.RLock(), HostCalls()
        self._gpus: dict[torch.device, Gpu] = {}
        self._guards: Guards | None = None
        self._capacities: OrderedDict[Hashable, list[Capacities]] = OrderedDict()
        self._recordings: OrderedDict[_Key, Recording] = OrderedDict()
        self._rehearsed: OrderedDict[_Key, int] = OrderedDict()
        self._left: Gradients = []
        self._new_in_a_row, self._replayed = 0, False
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(graphed, check_padding=self._checks_padding), (self._step, self._optimizers)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(self._step, "__get__"):
            return self
        if not hasattr(instance, "__dict__"):
            return MethodType(self, instance)
        methods, key = vars(instance).setdefault("_opspack_graphed", _Methods()), (self, id(instance))
        if key not in methods:
            methods[key] = _Graphed(self._step.__get__(instance, owner), list(self._optimizers), self._checks_padding)
        return methods[key]

    @private.disable_dynamo
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        names = [*self._names, *(f"args[{n}]" for n in range(len(self._names), len(args)))][: len(args)]
        if twice := kwargs.keys() & names:
            raise TypeError(f"the step got {twice.pop()} both by position and by name; pass it once")
        batch = Batch(dict(zip(names, args, strict=True), **kwargs))

        def call(leaves: list[Any]) -> R:
            given = batch.build(leaves)
            result = self._step(*(given[name] for name in names), **{name: given[name] for name in kwargs})
            if (after := Tree(given)).shape != batch.shape or any(map(operator.is_not, after.leaves, leaves)):
                self._warn("changes a list, dict or dataclass among its arguments, but has only a copy of it")
            return result

        with self._lock:
            device = self._device(batch)
            if device is None and not batch.jagged:
                return call(batch.leaves)
            guards = self._current_guards(batch)
            if batch.jagged and guards.has_stock_bags:
                self._refuse("torch's EmbeddingBag would add the padding to its last bag; use opspack.EmbeddingDict")
                gpu = None
            elif device is None:
                capacities, call_padded = self._padded(call, batch, guards)
                return call_padded(batch.with_padding(capacities))
            else:
                gpu = self._gpu(batch, guards, device)
            if gpu is None:
                return call([leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in batch.leaves])
            faults.poll_gpus()
            with gpu.turn():
                return self._run(call, batch, guards, gpu)  # type: ignore[no-any-return]

    def _padded(
        self, call: Callable[[list[Any]], R], batch: Batch, guards: Guards
    ) -> tuple[Capacities, Callable[[list[Any]], R]]:
        """How far to pad the batch, and what to call on it. The first call of each kind checks for reads of padding."""
        capacities = self._choose_capacities(batch)
        if not (self._checks_padding and batch.jagged):
            return capacities, call
        options = tuple(own for own in batch.leaves if isinstance(own, bool | str | None))
        kind = batch.shape, options, guards.key, torch.is_grad_enabled()
        if self._checked.get(kind, len(self._checked) >= MAX_GRAPHS):
            return capacities, call
        check = PaddingCheck(sizes := PaddedSizes(batch, guards))

        def checked(leaves: list[Any]) -> R:
            try:
                result: R = check.run(call, leaves)
            except PaddingReadError as error:
                raise RuntimeError(f"opspack.graphed refuses {_culprit(error)}: {error}. {_MASK_IT}") from error
            if check.looked_up and torch.is_grad_enabled() and guards.lookups_leave_traces:
                self._warn(
                    f"trains the rows that the padding of {check.looked_up} names; give it the id -1, with where()"
                )
            self._checked[kind] = kind in self._checked or not (check.reduced or 0 in batch.lengths)
            return result

        return sizes.capacities, checked

    def _choose_capacities(self, batch: Batch) -> Capacities:
        """Batches whose other shapes differ, as a short last one's do, have their own."""
        shapes = batch.shape, *(batch.signature[at] for at in batch.tensors)
        known = self._capacities[shapes] = self._capacities.pop(shapes, [])
        _trim(self._capacities, _REMEMBERED)
        return batch.capacities(known)

    def _current_guards(self, batch: Batch) -> Guards:
        roots = [self._step, self._optimizers, *(batch.leaves[at] for at in batch.objects)]
        if self._guards is None or not self._guards.hold(roots):
            paths = batch.paths()
            names = ["step", "optimizers", *(f"the argument {paths[at]}" for at in batch.objects)]
            self._guards = Guards(dict(zip(names, roots, strict=True)))
        return self._guards

    def _device(self, batch: Batch) -> torch.device | None:
        """The GPU that the step's own tensors are on, or else its arguments."""
        if not torch.cuda.is_initialized():
            return None
        tensors = [*self._current_guards(batch).tensors.values(), *(batch.leaves[at] for at in batch.tensors)]
        return next((tensor.device for tensor in tensors if tensor.is_cuda), None)

    def _gpu(self, batch: Batch, guards: Guards, device: torch.device) -> Gpu | None:
        """`None` if the call must run as it is."""
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        if torch.is_grad_enabled() and guards.has_ddp:
            self._refuse("DistributedDataParallel keeps state that a replay would not advance; use torch.compile")
            return None
        if wanting := [at for at in batch.tensors if batch.leaves[at].requires_grad and torch.is_grad_enabled()]:
            self._refuse(f"{batch.paths()[wanting[0]]} requires grad; compute it inside the step, or detach() it")
            return None
        if device not in self._gpus:
            try:
                self._gpus[device] = Gpu(device)
            except CompilerMissingError as error:
                self._refuse(str(error))
        return self._gpus.get(device)

    def _run(self, call: Callable[[list[Any]], R], batch: Batch, guards: Guards, gpu: Gpu) -> Any:
        capacities, call = self._padded(call, batch, guards)
        key = batch.shape, batch.signature, capacities, guards.key, tuple(guards.moving(gpu.device).items())
        recording = self._recordings.get(key)
        inputs = Inputs(batch, capacities, gpu.device) if recording is None else recording.inputs
        inputs.fill(batch, gpu.upload([batch.leaves[at] for at in batch.tensors]))
        if recording is None:
            step = functools.partial(call, inputs.leaves)
            if self._rehearsed.get(key, 0) < WARM_UPS:
                return self._rehearse(step, inputs, batch, key, gpu)
            recording = self._recordings[key] = self._capture(step, inputs, guards, gpu)
            del self._rehearsed[key]
            _trim(self._recordings, MAX_GRAPHS)
        self._recordings.move_to_end(key)
        self._new_in_a_row, self._replayed = 0, True
        self._rescue_gradients(recording)
        results = recording.replay()
        inputs.write_back(batch, recording.written)
        return results

    def _rescue_gradients(self, recording: Recording) -> None:
        """Gradients that one graph has left lie in the pool, where another may overwrite them."""
        if recording.left is not self._left:
            replaced = {parameter for parameter, _ in recording.left}
            for parameter, gradient in self._left:
                if gradient is not None and parameter.grad is gradient and parameter not in replaced:
                    parameter.grad = gradient.clone()
            self._left = recording.left

    def _capture(self, step: Callable[[], R], inputs: Inputs, guards: Guards, gpu: Gpu) -> Recording:
        try:
            return Recording(step, inputs, guards, self._calls, gpu)
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            cure = _CURES["legacy stream" in cause]
            raise RuntimeError(
                f"opspack.graphed cannot capture {_culprit(error)}: {cause}. {cure} This call changed no tensor."
            ) from error

    def _rehearse(self, step: Callable[[], R], inputs: Inputs, batch: Batch, key: _Key, gpu: Gpu) -> Any:
        self._note_if_new(batch, key)
        repeats, self._replayed = not self._replayed, False
        before = self._current_guards(batch)
        state = before.state(gpu.device)
        with gpu.aside():
            rehearsal = Rehearsal(step, before, self._calls)
        inputs.write_back(batch, [buffer for buffer in inputs.buffers if private.version(buffer)])
        after = self._current_guards(batch)
        changed = _differences(state, after.state(gpu.device))
        known = after.trainers.values()
        self._optimizers += {own: None for own in rehearsal.optimizers if not any(own is other for other in known)}
        obstacles = [*rehearsal.obstacles, *(f"it changes {path}; do that outside it" for path in changed[:1])]
        count = self._rehearsed.pop(key, 0) + 1
        # A step that begins with `train()` changes something only after an evaluation.
        if obstacles and count >= WARM_UPS and (rehearsal.obstacles or repeats):
            self._refuse(obstacles[0])
        self._rehearsed[key] = min(count, WARM_UPS - 1) if obstacles else count
        _trim(self._rehearsed, _REMEMBERED)
        return rehearsal.results.copy()

    def _note_if_new(self, batch: Batch, key: _Key) -> None:
        self._new_in_a_row = 0 if key in self._rehearsed else self._new_in_a_row + 1
        if self._new_in_a_row == _PATIENCE:
            last = next(reversed(self._rehearsed))
            names = [f"the argument {path}" for path in batch.paths()]
            old, new = (
                {**dict(zip(names, own[1], strict=False)), **dict(own[3]), **dict(own[4])} for own in (last, key)
            )
            self._refuse(
                f"{[*_differences(old, new), 'the nesting of its arguments'][0]} is new at every call; keep a changing "
                "number in a tensor on the GPU, and pass a batch as tensors and Jagged, in tuples, dicts or dataclasses"
            )

    def _refuse(self, reason: str) -> None:
        self._warn(f"runs without a CUDA graph, because {reason}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"the step of opspack.graphed {text}", RuntimeWarning, stacklevel=2)


def _differences(old: dict[str, Hashable], new: dict[str, Hashable]) -> list[str]:
    return [path for path in new | old if path not in old or path not in new or old[path] != new[path]]


def _parameter_names(step: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(step, "forward", step)).parameters.values()
    except ValueError:  # A built-in function.
        return []
    return [own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD]


def _culprit(error: BaseException) -> str:
    """The innermost line of the program's own code."""
    frames = [own for own in traceback.walk_tb(error.__traceback__) if not is_library(own[0].f_globals.get("__name__"))]
    if not frames:
        return "the step"
    (frame,) = traceback.StackSummary.extract(frames[-1:])  # type: ignore[arg-type]
    return f"line {frame.lineno} of {frame.filename}, `{frame.line}`"
