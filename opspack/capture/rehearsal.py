"""Watches a step that runs directly for what a replay would not repeat."""

import pickle
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from opspack.capture.guards import Guards, Scheduler, is_capturable
from opspack.capture.host_calls import HostCalls
from opspack.capture.recording import Results
from opspack.capture.trees import CONSTANTS, Tree
from opspack.runtime import private


def _random_states() -> dict[str, Hashable]:
    return {
        "Python's random module": random.getstate(),
        "NumPy's generator": pickle.dumps(np.random.get_state()),
        "torch's CPU generator": torch.get_rng_state().numpy().tobytes(),
    }


class Rehearsal:
    """Runs `step`. `obstacles` says why it must not be captured, and `optimizers` has those that it stepped."""

    def __init__(self, step: Callable[[], Any], guards: Guards, calls: HostCalls) -> None:
        self.obstacles = [f"it draws from {path}; draw outside it, or on the GPU" for path in guards.iterators]
        self.optimizers: list[torch.optim.Optimizer] = []
        self._depth, self._reads_schedule = 0, guards.reads_schedule
        found = ((parameter, parameter.grad) for parameter in guards.parameters)
        self._found = {parameter: (grad, private.version(grad)) for parameter, grad in found if grad is not None}
        self._reused: list[torch.Tensor] = []
        before = _random_states()
        with calls.handled(guards.trainers.values(), self._host_call, self._before_step):
            self.results = Results(step())
        drawn = [name for name, state in _random_states().items() if state != before[name]]
        self.obstacles += [f"it draws from {name}; draw outside it, or on the GPU" for name in drawn]
        self._reused += [p for p, (grad, version) in self._found.items() if private.version(grad) != version]
        if guards.reads_gradients:  # If it makes no new one, what it reads can only be the old.
            self._reused += [p for p, (grad, _) in self._found.items() if p.grad is None or p.grad is grad]
        if paths := [path for path, tensor in guards.tensors.items() if any(tensor is p for p in self._reused[:1])]:
            self.obstacles.append(
                f"it uses the gradient that {paths[0]} had before the call; pass all the micro-batches of a step to "
                "one call, and use zero_grad(set_to_none=True)"
            )
        self._check_results(self.results.tree)

    def _host_call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, *kwargs.values()))):
            self.obstacles.append("it gives a closure to a stock optimizer; call backward() before step() instead")
        if private.in_backward():  # Only the thread that began a graph can end it.
            self.obstacles.append("it steps a stock optimizer in backward; step it after backward()")
        if self._reads_schedule and isinstance(getattr(method, "__self__", None), Scheduler):
            self.obstacles.append("it steps a scheduler and reads what that sets; step the scheduler outside it")
        self._depth += 1
        try:
            return method(*args, **kwargs)
        finally:
            self._depth -= 1

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.append(optimizer)
        if not (self._depth or is_capturable(optimizer)):
            name = type(optimizer).__name__
            self.obstacles.append(f"it holds on to the step method of {name}; write optimizer.step() in the step")
        stepped = (p for group in optimizer.param_groups for p in group["params"] if p in self._found)
        self._reused += [p for p in stepped if p.grad is self._found[p][0]]

    def _check_results(self, tree: Tree) -> None:
        for leaf in tree.leaves:
            if not isinstance(leaf, (torch.Tensor, *CONSTANTS)):
                self.obstacles.append(
                    f"it returns a {type(leaf).__name__}; return tensors, in tuples, lists, dicts or dataclasses"
                )
