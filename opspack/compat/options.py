"""Turns the arguments that FBGEMM's embedding modules share into opspack's."""

import os
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from opspack.compat.enums import BoundsCheckMode, PoolingMode, SparseType
from opspack.compat.unsupported import refuse
from opspack.compat.vectors import flat
from opspack.sparse.kernels.batches import feature_of_ids
from opspack.sparse.select import upload
from opspack.tbe.layout import Table
from opspack.tbe.variable_batch import BatchSizes

Device = torch.device | str | int | None

_FLOATS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)


def float_dtype(name: str, precision: SparseType) -> torch.dtype:
    if precision not in _FLOATS:
        refuse(f"{name}={precision!r}", "use SparseType.FP32, FP16 or BF16")
    return precision.as_dtype()


def pooling(mode: PoolingMode) -> str:
    return PoolingMode(mode).name.lower()


def _environment_number(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name, default))
    except ValueError:
        raise ValueError(f"{name} is {os.environ[name]!r}; set it to an integer, or unset it") from None


def bounds_mode(mode: BoundsCheckMode) -> BoundsCheckMode:
    """The mode in force, by its plain name."""
    chosen = BoundsCheckMode(_environment_number("FBGEMM_TBE_BOUNDS_CHECK_MODE", mode))
    return BoundsCheckMode[chosen.name.removeprefix("V2_")]


def bounds(mode: BoundsCheckMode) -> str:
    return {BoundsCheckMode.FATAL: "raise", BoundsCheckMode.WARNING: "warn"}.get(bounds_mode(mode), "ignore")


def is_experimental(use_experimental_tbe: bool) -> bool:
    return _environment_number("FBGEMM_EXPERIMENTAL_TBE", 0) == 1 or bool(use_experimental_tbe)


def kernel(experimental: bool) -> str:
    return "v2" if experimental or os.environ.get("FBGEMM_TBE_V2", "").strip() == "1" else "auto"


def resolve(device: Device, on_cpu: bool) -> torch.device:
    """`device`, with an index if it is a GPU. By default the CPU if `on_cpu`, and else the current GPU."""
    if device is None and not on_cpu and not torch.cuda.is_available():
        raise RuntimeError("these tables are to be on a GPU, but CUDA is not available; ask for the CPU instead")
    return torch.empty(0, device=("cpu" if on_cpu else "cuda") if device is None else device).device


def tables(shapes: Iterable[Sequence[int]], names: Sequence[str] | None = None) -> list[Table]:
    """Tables with distinct names, which only error messages show. An empty shard gets one row, which no view shows."""
    made: dict[str, Table] = {}
    for number, (rows, dim) in enumerate(shapes):
        name = str(names[number] if names and number < len(names) else "").replace(".", "_") or str(number)
        while name in made:  # The column shards of one table have one name.
            name = f"{name}#{number}"
        made[name] = Table(name, rows or 1, dim)
    return list(made.values())


def describe(shapes: Sequence[Sequence[int]], features: Sequence[int]) -> dict[str, Tensor]:
    """The tensors in which FBGEMM's modules describe their features."""
    *first_rows, rows = accumulate([0, *(shape[0] for shape in shapes)])
    dims = [shapes[table][1] for table in features]
    return {
        "D_offsets": torch.tensor([*accumulate([0, *dims])], dtype=torch.int32, device="cpu"),
        "hash_size_cumsum": torch.tensor([*(first_rows[table] for table in features), rows], device="cpu"),
        "rows_per_table": torch.tensor([shapes[table][0] for table in features], device="cpu"),
        "feature_dims": torch.tensor(dims, device="cpu"),
    }


def features_of(
    indices: Tensor, offsets: Tensor, features: int, batch_sizes: BatchSizes | None = None, nearest: bool = True
) -> Tensor:
    """The feature of each id. One that lies in no bag gets the nearest, or else -1 or `features`."""
    bags = offsets.shape[0] - 1
    batches = [bags // features] * features if batch_sizes is None else [sum(own) for own in batch_sizes]
    first_bags = upload(list(accumulate([0, *batches])), offsets.device).clamp(0, bags)
    found = feature_of_ids(offsets, first_bags, indices.shape[0])
    return found.clamp(0, features - 1) if nearest else found


def masked_weights(
    weights: Tensor | None, wanted: Tensor | None, indices: Tensor, offsets: Tensor, batch_sizes: BatchSizes | None
) -> Tensor | None:
    """Flat floating-point per-sample weights, whose gradient is zero for each feature whose entry of `wanted` is."""
    weights, wanted = flat(weights), flat(wanted)
    if isinstance(weights, Tensor) and not (weights.is_floating_point() or weights.is_complex()):
        return weights.float()
    if weights is None or wanted is None or not weights.requires_grad:
        return weights
    trains = wanted.to(weights.device)[features_of(indices, offsets, wanted.shape[0], batch_sizes)] != 0
    return torch.where(trains, weights, weights.detach())
