"""The calls in a step that run between its graphs, and not in them.

Stock optimizers read their options, and count steps, in Python. Schedulers do nothing else, and a `GradScaler` may
wait for the GPU. Each runs as it would in the plain loop, while the GPU works on the graph before it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opspack.capture.guards import is_capturable
from opspack.runtime import private

Handler = Callable[..., Any]
"""Takes an object's bound method, and then its arguments."""


def _methods(trainer: Any) -> tuple[str, ...]:
    if isinstance(trainer, torch.amp.GradScaler):
        return ("unscale_", "step", "update") if trainer.is_enabled() else ()
    return () if is_capturable(trainer) else ("step",)


class HostCalls:
    def __init__(self) -> None:
        self._handler: Handler | None = None
        self._real: dict[tuple[int, str], Callable[..., Any]] = {}
        # The same functions serve every call, or a compiled step would be compiled again.
        self._stand_ins: dict[tuple[int, str], Callable[..., Any]] = {}

    def _stand_in(self, key: tuple[int, str]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            assert self._handler is not None
            return self._handler(self._real[key], *args, **kwargs)

        if key not in self._stand_ins:
            self._stand_ins[key] = private.disable_dynamo(call)
            setattr(self._stand_ins[key], private.SEEN_BY_SCHEDULER, True)
        return self._stand_ins[key]

    @contextlib.contextmanager
    def handled(
        self, trainers: Iterable[Any], handler: Handler, before_step: Callable[[Any], object] = id
    ) -> Iterator[None]:
        """Inside the block, the host calls of `trainers` go to `handler`, and any optimizer calls `before_step`."""
        thread = threading.get_ident()

        def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling() and (threading.get_ident() == thread or private.in_backward()):
                before_step(optimizer)

        with contextlib.ExitStack() as undo:
            self._handler = handler
            undo.callback(setattr, self, "_handler", None)
            undo.callback(self._real.clear)
            undo.enter_context(register_optimizer_step_pre_hook(hook))
            for trainer in trainers:
                for name in _methods(trainer):
                    own = vars(trainer)
                    undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name)))
                    self._real[id(trainer), name] = getattr(trainer, name)
                    own[name] = self._stand_in((id(trainer), name))
            yield
