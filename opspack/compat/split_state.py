"""FBGEMM's functions for laying out and allocating a training module's buffers.

opspack allocates its own. But programs replace `apply_split_helper` to choose the first values, so a replacement is
called, and what it makes is copied.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opspack.compat.checkpoint import BUFFERS, Family
from opspack.compat.enums import ComputeDevice, EmbeddingLocation, SparseType
from opspack.compat.unsupported import refuse

_HOME = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


class SplitState(NamedTuple):
    """The elements in each buffer and, for each table, its buffer and its start there."""

    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def _lay_out(sizes: Sequence[int], placements: list[EmbeddingLocation]) -> SplitState:
    ends, starts = {"dev": 0, "host": 0, "uvm": 0}, []
    for size, placement in zip(sizes, placements, strict=True):
        starts.append(ends[BUFFERS[placement]])
        ends[BUFFERS[placement]] += size
    return SplitState(ends["dev"], ends["host"], ends["uvm"], placements, starts)


def construct_split_state(
    embedding_specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
    rowwise: bool,
    cacheable: bool,
    precision: SparseType = SparseType.FP32,
    int8_emb_row_dim_offset: int = 8,
    placement: EmbeddingLocation | None = None,
) -> SplitState:
    """Puts the tables back to back. A state with one number a row is never managed."""

    def placed(location: EmbeddingLocation) -> EmbeddingLocation:
        if location in (EmbeddingLocation.HOST, EmbeddingLocation.DEVICE):
            return location
        if rowwise:
            return EmbeddingLocation.DEVICE
        return location if cacheable and location == EmbeddingLocation.MANAGED_CACHING else EmbeddingLocation.MANAGED

    extra = int8_emb_row_dim_offset if precision == SparseType.INT8 else 0
    sizes = [rows if rowwise else rows * (dim + extra) for rows, dim, _, _ in embedding_specs]
    return _lay_out(sizes, [placed(spec[2] if placement is None else placement) for spec in embedding_specs])


def apply_split_helper(
    persistent_state_fn: Callable[[str, Tensor], None],
    set_attr_fn: Callable[[str, Any], None],
    current_device: torch.device,
    use_cpu: bool,
    feature_table_map: Sequence[int],
    split: SplitState,
    prefix: str,
    dtype: torch.dtype,
    enforce_hbm: bool = False,
    make_dev_param: bool = False,
    dev_reshape: tuple[int, ...] | None = None,
    uvm_tensors_log: list[str] | None = None,
    uvm_host_mapped: bool = False,
    make_persistent: bool = False,
    preallocated_host_buffer: Tensor | None = None,
) -> None:
    """Hands the two functions zeroed buffers for `split`, and its description, under names that start with `prefix`."""
    if split.uvm_size and not enforce_hbm:
        refuse("apply_split_helper for unified memory", "pass enforce_hbm=True")
    if preallocated_host_buffer is not None:
        refuse("preallocated_host_buffer", "leave it at its default")
    for name, by_table, kind in ("offsets", split.offsets, torch.int64), ("placements", split.placements, torch.int32):
        set_attr_fn(f"{prefix}_physical_{name}", by_table)
        by_feature = [int(by_table[table]) for table in feature_table_map]
        persistent_state_fn(f"{prefix}_{name}", torch.tensor(by_feature, dtype=kind, device=current_device))
    host_is_parameter = split.host_size > 0 and dtype != torch.uint8 and not make_persistent
    for suffix, shape, is_parameter in (
        ("dev", split.dev_size, make_dev_param),
        ("host", split.host_size, host_is_parameter),
        ("uvm", split.uvm_size, False),
    ):
        buffer = torch.zeros(shape, dtype=dtype, device=current_device)
        buffer = buffer.view(dev_reshape) if suffix == "dev" and dev_reshape and shape else buffer
        if is_parameter:
            set_attr_fn(f"{prefix}_{suffix}", nn.Parameter(buffer))
        else:
            persistent_state_fn(f"{prefix}_{suffix}", buffer)
    if uvm_tensors_log is not None and split.host_size:
        uvm_tensors_log.append(f"{prefix}_host")


def refuse_other_layouts(module: type) -> None:
    """A program's other ways to take part in FBGEMM's allocation would have no effect here."""
    if getattr(sys.modules.get(_HOME), "construct_split_state", construct_split_state) is not construct_split_state:
        refuse("replacing construct_split_state", "give each table its location in embedding_specs")
    if hasattr(module, "_apply_split"):
        refuse(f"{module.__name__}._apply_split", "write to the views of split_optimizer_states() instead")


def initialize(families: Mapping[str, Family], features: list[int], use_cpu: bool) -> None:
    """Gives new, zeroed tensors the values of a replaced `apply_split_helper`, if there is one."""
    helper = getattr(sys.modules.get(_HOME), "apply_split_helper", apply_split_helper)
    for name, family in families.items() if helper is not apply_split_helper else ():
        _initialize(helper, name, family, features, use_cpu)


def _initialize(helper: Callable[..., None], name: str, family: Family, features: list[int], use_cpu: bool) -> None:
    """The helper allocates in ordinary host memory, since the device may have no room for a second copy."""
    made: dict[str, Any] = {}
    split = _lay_out([math.prod(shape) for shape in family.shapes], family.placements)
    use_cpu = use_cpu and not split.uvm_size  # Helpers assert this, as FBGEMM has managed tables only on a GPU.
    given = made.__setitem__, made.__setitem__, torch.device("cpu"), use_cpu, features, split, name
    helper(*given, family.flats[0].dtype, True, False, None, [], uvm_host_mapped=False)
    parts = "dev", "host", "uvm", "offsets", "placements", "physical_offsets", "physical_placements"
    for key in made.keys() - {f"{name}_{part}" for part in parts}:
        refuse(f"an apply_split_helper that sets {key}", "set that on the module")
    try:
        tables = family.find(name, made, features)
    except (KeyError, ValueError) as error:
        refuse(f"an apply_split_helper that leaves out a buffer or a part of one ({error})", "make all of them")
    for view, values in zip(family.views(), tables, strict=True):
        if values.dtype != view.dtype:
            refuse(f"an apply_split_helper that makes {name} of {values.dtype}", f"keep it in {view.dtype}")
        view.copy_(values)
