"""A step that was captured, as CUDA graphs with host calls between them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.capture.gpu import Gpu
from opspack.capture.guards import Guards, Place
from opspack.capture.host_calls import HostCalls
from opspack.capture.inputs import Inputs
from opspack.capture.trees import Tree
from opspack.runtime import faults, interrupts, private
from opspack.tbe import observers
from opspack.tbe.host import row_cache

Gradients = list[tuple[Tensor, Tensor | None]]


class _Ended(torch.autograd.Function):
    """A copy of a result whose autograd graph a replay does not build."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise NotImplementedError(
            "backward() has reached a result of opspack.graphed, which a CUDA graph cannot differentiate; "
            "call backward() inside the step, or detach() the result"
        )


class Results:
    """What a step returned, without its autograd graph."""

    def __init__(self, value: Any) -> None:
        self.tree = Tree(value)
        self._differentiable = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in self.tree.leaves]
        self.tree.leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in self.tree.leaves]

    def copy(self) -> Any:
        leaves = []
        for leaf, differentiable in zip(self.tree.leaves, self._differentiable, strict=True):
            if differentiable and torch.is_grad_enabled():
                leaves.append(_Ended.apply(torch.empty(0, device="cpu", requires_grad=True), leaf))
            else:
                leaves.append(leaf.clone() if isinstance(leaf, Tensor) else leaf)
        return self.tree.build(leaves)


def _assign(gradients: Gradients) -> None:
    for parameter, gradient in gradients:
        parameter.grad = gradient


class _Stage(NamedTuple):
    """A graph, what the Python beside it did to gradients and counters, and the host call that follows."""

    graph: Callable[[], None] | None
    gradients: Gradients
    counts: list[tuple[Place, int]]
    call: Callable[[], Any] | None


class Recording:
    """Making one runs nothing and changes nothing, even if it raises.

    `left` has the parameters whose `.grad` the step replaces, with what it leaves there.
    """

    def __init__(self, step: Callable[[], Any], inputs: Inputs, guards: Guards, calls: HostCalls, gpu: Gpu) -> None:
        self.inputs, self._guards = inputs, guards  # Whatever the graphs point to stays alive.
        self._trackers = [observers.following(weight) for weight in guards.tables]
        tensors, parameters = [*guards.tensors.values(), *inputs.buffers], guards.parameters
        versions = list(map(observers.outside_version, tensors))
        found = [parameter.grad for parameter in parameters]
        counted = [counter.get() for counter in guards.counters]
        stages: list[_Stage] = []

        def take_counts() -> list[tuple[Place, int]]:
            counts = [(own, own.get() - old) for own, old in zip(guards.counters, counted, strict=True)]
            for counter, amount in counts:
                counter.add(-amount)
            return counts

        def end_stage(call: Callable[[], Any] | None) -> None:
            stages.append(_Stage(cut(), [(p, p.grad) for p in parameters], take_counts(), call))

        def defer(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            end_stage(functools.partial(method, *args, **kwargs))

        torch.clear_autocast_cache()  # An enclosing autocast has casts of today's weights.
        try:
            with gpu.capturing() as cut, calls.handled(guards.trainers.values(), defer):
                self.results = Results(step())
                end_stage(None)
        finally:
            torch.clear_autocast_cache()
            _assign(list(zip(parameters, found, strict=True)))
            take_counts()
        replaced = [n for n, grad in enumerate(found) if any(own.gradients[n][1] is not grad for own in stages)]
        self._stages = [own._replace(gradients=[own.gradients[n] for n in replaced]) for own in stages]
        self.left = self._stages[-1].gradients
        self.written: Sequence[Tensor] = [
            tensor for tensor, old in zip(tensors, versions, strict=True) if observers.outside_version(tensor) != old
        ]

    def replay(self) -> Any:
        with contextlib.ExitStack() as held:
            for weight in self._guards.tables:
                held.enter_context(observers.exclusive(weight))
                held.enter_context(row_cache.using(weight))
            with faults.postponed(), interrupts.Deferred():
                private.increment_version(self.written)
                for graph, gradients, counts, call in self._stages:
                    if graph is not None:
                        graph()
                    _assign(gradients)
                    for counter, amount in counts:
                        counter.add(amount)
                    if call is not None:
                        call()
        return self.results.copy()
