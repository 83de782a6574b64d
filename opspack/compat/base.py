"""What FBGEMM's three embedding modules have in common."""

import logging
import uuid
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from opspack.compat.unsupported import refuse


class EmbeddingModule(nn.Module):
    _FIXED: ClassVar[tuple[str, ...]] = ("bounds_check_mode_int", "output_dtype", "pooling_mode")
    """FBGEMM reads these attributes on each call, while here they only record what the constructor was given."""

    def __init__(self) -> None:
        super().__init__()
        self.uuid = str(uuid.uuid4())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._FIXED and vars(self).get(name, value) != value:
            refuse(f"changing {name} to {value!r}", "choose it in the constructor")
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse(f"torch.jit.script of {type(self).__name__}", "use torch.compile or torch.export")

    def log(self, msg: str) -> None:
        logging.getLogger("fbgemm_gpu").info("%s: %s", self.uuid, msg)


class CachingModule(EmbeddingModule):
    """The constructors refuse the options that record metrics, so these answer as FBGEMM does without them."""

    def get_cache_miss_counter(self) -> Tensor:
        return self.get_table_wise_cache_miss().new_zeros(2)

    def get_table_wise_cache_miss(self) -> Tensor:
        return self.get_buffer("table_wise_cache_miss")

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> NoReturn:
        refuse("the cache statistics of gather_uvm_cache_stats")

    print_uvm_cache_stats = reset_uvm_cache_stats = get_uvm_cache_stats


def effect(fn: Callable[[Tensor], Tensor], device: torch.device) -> tuple[torch.device, bool]:
    """Where a function that `Module._apply` was given puts a tensor on `device`, and whether in shared memory."""
    probe = fn(torch.zeros(1, device=device))
    return probe.device, probe.is_cpu and probe.is_shared()
