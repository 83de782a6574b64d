"""When the ranks meet: as a backward pass ends, to average, and before a step, to check that they will step alike."""

import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from opspack.distributed.averaging import Local, Offer
from opspack.distributed.ranks import Ranks
from opspack.optim.base import RowOptimizer
from opspack.runtime import faults, graphs, private
from opspack.tbe.base import IN_BACKWARD_HOOKS

REPLICATED = WeakIdKeyDictionary()
"""For each replicated weight, its `Replicas`."""

_OF_MODULE: "weakref.WeakKeyDictionary[nn.Module, Replicas]" = weakref.WeakKeyDictionary()


class Replicas:
    """The tables of one call of `replicate`, whose `name` is the same on all ranks. It keeps no module alive."""

    def __init__(self, modules: list[Any], ranks: Ranks, name: str) -> None:
        self.ranks, self._name = ranks, name
        self._modules = [(weakref.ref(module), weakref.ref(module.weight)) for module in modules]
        self._hooks = WeakIdKeyDictionary()
        self._exchanges = 0
        self._under_ddp = False
        self._awaited = False  # DDP has run a forward outside `no_sync()` since the last exchange.
        self._deferred = False  # It has run one inside, and none is awaited.
        self._due = False  # This backward pass calls for an exchange.
        self._queued: Callable[[], object] = lambda: None  # The call that ends it. A pass that fails drops that.
        self._unsent: set[int] = set()  # The ids of weights whose gradients have grown since the last exchange.
        for module in modules:
            for earlier in {_OF_MODULE.get(module), REPLICATED.get(module.weight)}:
                if earlier is not None and earlier is not self:
                    earlier._release(module)
            _OF_MODULE[module] = REPLICATED[module.weight] = self
            self._hook(module.weight, self._after_tables)
        step_hook = register_optimizer_step_pre_hook(partial(_before_step, weakref.ref(self)))
        self._unhook_step = weakref.finalize(self, step_hook.remove)

    def _weights(self) -> list[Tensor]:
        """Each once, though modules may share one."""
        weights = (reference() for _, reference in self._modules)
        return [*{id(weight): weight for weight in weights if weight is not None}.values()]

    def _release(self, module: Any) -> None:
        """A later call of `replicate` takes `module` over."""
        self._modules = [
            (own, weight) for own, weight in self._modules if own() is not module and weight() is not module.weight
        ]
        for parameter in list(self._hooks):
            if parameter is module.weight or not self._modules:
                self._hooks.pop(parameter).remove()
        if not self._modules:
            self._unhook_step()

    def _hook(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
        if parameter not in self._hooks and parameter.is_floating_point():
            trains = parameter.requires_grad  # A frozen one takes no hook, but may be thawed later.
            self._hooks[parameter] = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
            parameter.requires_grad_(trains)

    # Backward.

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """A gradient for one of the model's other `parameters` shows a backward pass that may miss the tables."""
        for parameter in parameters:
            if parameter not in REPLICATED and not nn.parameter.is_lazy(parameter):
                self._hook(parameter, self._after_other)

    def note_forward(self, outputs: list[Tensor], syncs: bool) -> None:
        """Of DDP, which decides at the forward whether the backward pass averages."""
        self._under_ddp, self._awaited = True, self._awaited or syncs
        self._deferred = not self._awaited
        # A reentrant checkpoint is a backward pass of its own, inside the one that starts here and ends after it.
        for output in outputs:
            if output.grad_fn is not None:
                output.register_hook(self._queue)

    @private.disable_dynamo
    def _after_tables(self, weight: Tensor) -> None:
        if not dist.is_initialized():
            return
        refuse_in_backward(weight)
        refuse_capture(weight.device)
        self._unsent.add(id(weight))
        if private.in_compiled_autograd():
            raise NotImplementedError(
                "compiled autograd does not tell opspack.replicate when a backward pass ends, so the ranks cannot "
                "average their gradients; turn it off, and compile the model alone"
            )
        if not self._deferred:
            self._queue()
            self._due = True

    @private.outside_dynamo
    def _after_other(self, parameter: Tensor) -> None:
        if not torch.compiler.is_compiling() and (self._awaited or not self._under_ddp) and dist.is_initialized():
            refuse_capture(parameter.device)
            self._queue()
            self._due = True

    @torch.utils.hooks.unserializable_hook
    @private.outside_dynamo
    def _queue(self, gradient: Tensor | None = None) -> None:
        """DDP's own collectives, some of which also end the pass, must come before ours on every rank."""
        if not torch.compiler.is_compiling() and self._queued() is None:
            last = partial(self._end_backward)
            self._queued, self._due = weakref.ref(last), False
            private.after_backward(partial(private.after_backward, last))

    @private.outside_dynamo
    def _end_backward(self) -> None:
        self._queued = lambda: None
        if self._due and (weights := self._weights()):
            self._awaited = False
            self._average(weights, "backward()", keep=True)
            self._unsent.clear()

    def _meet(self, occasion: str, notes: list[Any], device: torch.device) -> list[tuple[Any, ...]]:
        """Tells the others a note for each weight, and returns all ranks' notes for each. Errors are raised on all."""
        names, occasions, told = zip(*self.ranks.tell([self._name, occasion, notes], device), strict=True)
        if len(set(names)) > 1 or (len(set(occasions)) == 1 and len(set(map(len, told))) > 1):
            raise RuntimeError(
                f"the ranks reached different replicated tables in {occasion}; call replicate once, on a module that "
                "holds all tables, and step the same optimizers in the same order on every rank"
            )
        if other := next((rank for rank, own in enumerate(occasions) if own != occasions[0]), None):
            raise RuntimeError(
                f"rank 0 of the replicated tables is in {occasions[0]}, but rank {other} is in {occasions[other]}; "
                "every rank must call backward() and step() equally often, so give a rank with no data an empty batch"
            )
        return list(zip(*told, strict=True))

    @torch.no_grad()
    def _average(self, weights: list[Tensor], occasion: str, keep: bool) -> None:
        with faults.postponed():
            gradients = [Local(weight, keep) for weight in weights]
            told = self._meet(occasion, [gradient.offer() for gradient in gradients], weights[0].device)
            offers = [[Offer(*note) for note in notes] for notes in told]
            if any(offer.kept != own[0].kept for own in offers for offer in own):
                return self._average(weights, occasion, keep=False)  # Some rank has changed what was averaged before.
            self._exchanges += 1
            for gradient, own in zip(gradients, offers, strict=True):
                gradient.average(own, self.ranks, self._exchanges)

    # The step.

    def stepped_by(self, optimizer: Optimizer) -> list[Tensor]:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for module, weight in ((module(), weight()) for module, weight in self._modules):
            now = getattr(module, "weight", weight)
            if now is not weight and id(now) in held and now not in REPLICATED:
                raise RuntimeError(
                    f"the weight of {type(module).__name__} was replaced after opspack.replicate, so the ranks have "
                    "not averaged its gradient; call replicate again after assigning or loading with assign=True"
                )
        return [weight for weight in self._weights() if id(weight) in held]

    @torch.no_grad()
    def align(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        """Leaves every rank the same seeds, and gradients of the same form: each form has its own order of sums."""
        refuse_capture(weights[0].device)
        gradients = [Local(weight, keep=False) for weight in weights]
        notes = [(id(own.weight) in self._unsent and not own.empty, own.form, own.lookups) for own in gradients]
        told = self._meet("step()", notes, weights[0].device)
        if any(unsent for notes in told for unsent, *_ in notes):
            raise RuntimeError(
                "step() came before the ranks had averaged the gradient of replicated tables, so they would drift "
                "apart; run the last forward and backward() of a step outside no_sync(), and step() after that"
            )
        # A rank that alone looks into its gradient, to log it, may have made it dense.
        if unlike := [weight for weight, own in zip(weights, told, strict=True) if own.count(own[0]) < len(own)]:
            self._average(unlike, "step()", keep=False)
        if isinstance(optimizer, RowOptimizer) and (rounded := [own for own in weights if own.element_size() == 2]):
            optimizer._follow()
            for weight in rounded:  # At every step, since any rank may have loaded another seed.
                self.ranks.broadcast_(optimizer._states[weight].buffers[0][1:], weight.device)


def _before_step(
    reference: "weakref.ref[Replicas]", optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if (replicas := reference()) is None or not dist.is_initialized():
        return None
    return _prepare_step(replicas, optimizer, args, kwargs)  # type: ignore[no-any-return]


@private.disable_dynamo
def _prepare_step(
    replicas: Replicas, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not (weights := replicas.stepped_by(optimizer)):
        return None
    _refuse_zero(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        replicas.align(optimizer, weights)
        return None

    def closure_then_align() -> Any:
        loss = closure()
        replicas.align(optimizer, weights)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_align, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_align}


def _refuse_zero(optimizer: Optimizer) -> None:
    module = sys.modules.get("torch.distributed.optim")  # It is slow to import.
    if module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer):
        raise NotImplementedError(
            "ZeroRedundancyOptimizer would step replicated tables on one rank and send them whole to the others; "
            "give the tables an optimizer of their own"
        )


def refuse_in_backward(weight: Tensor) -> None:
    if weight in IN_BACKWARD_HOOKS:
        raise NotImplementedError(
            "in_backward=True would update replicated tables before the ranks have averaged their gradients; "
            "use in_backward=False"
        )


def refuse_capture(device: torch.device) -> None:
    if graphs.capture_id(device):
        raise NotImplementedError(
            "a CUDA graph cannot capture the training of tables under opspack.replicate, since the ranks tell each "
            "other the sizes of their batches; run backward() and step() outside the graph, and use "
            'torch.compile(mode="reduce-overhead") for the model'
        )
