"""`replicate`."""

import reprlib
import uuid
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from opspack.distributed import ddp
from opspack.distributed.ranks import Ranks
from opspack.distributed.replicas import Replicas, refuse_in_backward
from opspack.runtime.state_dicts import is_distributed
from opspack.tbe import checkpoint
from opspack.tbe.dynamic.maps import MAPS_ATTRIBUTE
from opspack.tbe.dynamic.ops import follow_writes, note_indexed
from opspack.tbe.host import placement
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout
from opspack.tbe.observers import updating

M = TypeVar("M", bound=nn.Module)


def replicate(model: M, group: "dist.ProcessGroup | None" = None) -> M:
    """Makes the embedding tables in `model` data-parallel: the ranks exchange lookups, and never tables.

    Every rank calls it, before wrapping the model in `DistributedDataParallel`, which then takes the other parameters.
    The tables become the first rank's. From then on, `backward()` leaves them their gradient's mean over the ranks.

    Args:
        model: an embedding module, or any module that holds some.
        group: the ranks, as for DDP's `process_group`. By default all.

    Returns:
        `model` itself.
    """
    modules = _embedding_modules(model)
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("replicate needs a process group; call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group does not include this rank, {dist.get_rank()}; pass the group that does")
    weights = {f"{name}.weight".lstrip("."): module.weight for name, module in modules.items()}
    for name, weight in weights.items():
        _check(name, weight)
    ranks, device = Ranks(group), next(iter(weights.values())).device
    tables = [[getattr(weight, SPEC_ATTRIBUTE), str(weight.dtype), weight.device.type] for weight in weights.values()]
    names, told = zip(*ranks.tell([uuid.uuid4().hex, tables], device), strict=True)
    if other := next((rank for rank, own in enumerate(told) if own != told[0]), None):
        show = reprlib.Repr()
        show.maxstring = 200
        raise ValueError(
            f"model has the tables {show.repr(told[0])} on rank 0, but {show.repr(told[other])} on rank {other}; "
            "build the same model on every rank"
        )
    for weight in {id(weight): weight for weight in weights.values()}.values():
        placement.release(weight)
        with updating(weight, None), torch.no_grad():
            ranks.broadcast_(placement.on_host(weight), weight.device)
            if (maps := getattr(weight, MAPS_ATTRIBUTE, None)) is not None:
                follow_writes(maps, Layout.of(getattr(weight, SPEC_ATTRIBUTE)))
                ranks.broadcast_(maps, weight.device)
                note_indexed(maps)
    Replicas(list(modules.values()), ranks, names[0]).follow(model.parameters())
    ddp.watch_wrappers()
    return model


def _embedding_modules(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}; pass the module that has the tables")
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if any(module in checkpoint.MODULES for wrapper in wrappers for module in wrapper.modules()):
        raise ValueError(
            "model is already in DistributedDataParallel, which sends tables whole; call replicate before wrapping it"
        )
    if found := {name: module for name, module in model.named_modules() if module in checkpoint.MODULES}:
        return found
    raise ValueError(
        f"model, a {type(model).__name__}, has none of opspack's trainable embedding modules; "
        "DistributedDataParallel alone serves it"
    )


def _check(name: str, weight: Tensor) -> None:
    if is_distributed(weight):
        raise ValueError(f"{name} is sharded by FSDP2, so it cannot be replicated too; leave it out of fully_shard")
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device; call to_empty(device=...) before replicate")
    refuse_in_backward(weight)
