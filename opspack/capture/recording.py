"""A step that was captured, as CUDA graphs with host calls between them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opspack.capture.gpu import Gpu
from opspack.capture.guards import Guards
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
        stages: list[tuple[Callable[[], None] | None, list[Tensor | None], Callable[[], Any] | None]] = []

        def defer(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            stages.append((cut(), [p.grad for p in parameters], functools.partial(method, *args, **kwargs)))

        torch.clear_autocast_cache()  # An enclosing autocast has casts of today's weights.
        try:
            with gpu.capturing() as cut, calls.handled(guards.trainers.values(), defer):
                self.results = Results(step())
                stages.append((cut(), [p.grad for p in parameters], None))
        finally:
            torch.clear_autocast_cache()
            _assign(list(zip(parameters, found, strict=True)))
        replaced = [n for n, grad in enumerate(found) if any(grads[n] is not grad for _, grads, _ in stages)]
        self._stages = [(graph, [(parameters[n], grads[n]) for n in replaced], call) for graph, grads, call in stages]
        self.left: Gradients = self._stages[-1][1]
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
                for graph, gradients, call in self._stages:
                    if graph is not None:
                        graph()
                    _assign(gradients)
                    if call is not None:
                        call()
        return self.results.copy()
