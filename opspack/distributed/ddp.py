"""Keeps replicated tables out of any DistributedDataParallel that is built around them, and follows its `no_sync()`."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from opspack.distributed.replicas import REPLICATED, Replicas, refuse_capture
from opspack.runtime import private
from opspack.tbe.dynamic.maps import MAPS_ATTRIBUTE


@functools.cache
def watch_wrappers() -> None:
    """A list of names on the model, which DDP also reads, would miss a compiled model and a parent of the model."""
    register_module_module_registration_hook(_adopt)


def _adopt(ddp: nn.Module, attribute: str, model: nn.Module | None) -> None:
    """DDP takes its module after it has chosen its group, and before it broadcasts parameters and builds buckets."""
    if not isinstance(ddp, DistributedDataParallel) or attribute != "module" or model is None:
        return
    weights = {name: own for name, own in model.named_parameters(remove_duplicate=False) if own in REPLICATED}
    if not weights:
        return
    members = dist.get_process_group_ranks(ddp.process_group)
    for name, weight in weights.items():
        if (own := REPLICATED[weight].ranks.members) != members:
            raise ValueError(
                f"{name} is replicated on the ranks {own}, but DistributedDataParallel has the ranks {members}; "
                "pass its process_group to opspack.replicate as group"
            )
    if not any(parameter.requires_grad for parameter in private.ddp_ignore(ddp, weights)):
        raise ValueError(
            "the model has nothing to train but its tables, which opspack.replicate keeps equal by itself; "
            "use it without DistributedDataParallel, or give it a dense parameter, such as a bias"
        )
    maps = {id(getattr(weight, MAPS_ATTRIBUTE)) for weight in weights.values() if hasattr(weight, MAPS_ATTRIBUTE)}
    ddp.parameters_to_ignore |= {name for name, own in model.named_buffers(remove_duplicate=False) if id(own) in maps}
    hooks = _Hooks(list(weights))
    ddp.register_forward_pre_hook(hooks.before_forward)
    ddp.register_forward_hook(hooks.after_forward)


class _Hooks:
    """They find the weights by name, so they notice a copy of the wrapper, whose tables nothing would average."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._following: weakref.WeakSet[Replicas] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hooks, (self._names,)

    def _replicas(self, ddp: DistributedDataParallel) -> list[Replicas]:
        """Those that a backward from this forward concerns."""
        found = []
        for name in self._names if torch.is_grad_enabled() else ():
            weight = ddp.module.get_parameter(name)
            if weight in REPLICATED:
                found.append(REPLICATED[weight])
            elif weight.requires_grad:
                raise RuntimeError(
                    f"DistributedDataParallel leaves {name} to opspack.replicate, but it has been copied or replaced "
                    "since; call opspack.replicate on the wrapper's module again, or run it under torch.no_grad()"
                )
        return list(dict.fromkeys(found))

    @private.disable_dynamo
    def before_forward(self, ddp: DistributedDataParallel, args: Any) -> None:
        for replicas in self._replicas(ddp):
            refuse_capture(ddp.device)
            if private.ddp_outlives_inputs(ddp):
                raise NotImplementedError(
                    "under Join, a rank that has run out of data would leave the others waiting for the lookups of "
                    "its replicated tables; give it empty batches, or pass throw_on_early_termination=True"
                )
            if replicas not in self._following:
                self._following.add(replicas)
                replicas.follow(ddp.parameters())

    @private.disable_dynamo
    def after_forward(self, ddp: DistributedDataParallel, args: Any, output: Any) -> None:
        for replicas in self._replicas(ddp):
            replicas.note_forward(private.ddp_outputs(output), ddp.require_backward_grad_sync)
