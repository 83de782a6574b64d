"""Finds each table's distinct ids with one sort, of the narrowest keys. See `csrc/sparse/unique.h`."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from opspack.runtime import cpu, cuda, faults
from opspack.runtime.dispatch import Backends
from opspack.runtime.fields import Fields
from opspack.runtime.sources import Define, constants
from opspack.sparse.kernels.batches import feature_of_ids

_THREADS, _TILE = constants("sparse/pieces.cuh").kThreads, constants("sparse/unique.h").kTile


def _run_cuda(name: str, fields: Fields, **macros: Define) -> None:
    cuda.kernel(fields["ids"].device, "sparse/unique.cu", name, fields, **macros)(fields["tasks"], _THREADS)


def _run_cpu(name: str, fields: Fields, **macros: Define) -> None:
    cpu.kernel("sparse/unique.cpp", name, fields, **macros)()


def _find(
    run: Callable[..., None], lengths: Tensor, new_offsets: Tensor, ids: Tensor, offsets: Tensor, edges: Tensor
) -> tuple[Tensor, Tensor]:
    count, bags, runs = ids.shape[0], lengths.shape[0], edges.shape[0] + 3
    extremes = offsets.new_full((runs, 2), -(2**63))
    fields = {
        "ids": ids,
        "offsets": offsets,
        "edges": edges,
        "count": count,
        "bags": bags,
        "batch": bags // (edges.shape[0] - 1),
        "runs": runs,
        "tasks": (count + bags) // _TILE + runs,
        "extremes": extremes,
        **dict.fromkeys(["bases", "keys", "distinct", "unique"]),
        "lengths": lengths,
        "new_offsets": new_offsets,
    }
    step = partial(run, INDEX=ids.dtype, OFFSET=lengths.dtype)
    step("measure_runs", fields, KEY=torch.int32)
    spans = [max(greatest - ~flipped_least + 1, 0) for flipped_least, greatest in extremes.tolist()]
    faults.poll_gpus()  # Bad offsets would leave some keys unwritten.
    bases = list(accumulate(spans, initial=-(2**31)))
    if bases[-1] >= 2**63:  # No key holds such ids, but one holds their ranks.
        values, ranks = torch.unique(ids, return_inverse=True)
        unique, reverse = _find(run, lengths, new_offsets, ranks, offsets, edges)
        return values[unique.clamp_(0, values.shape[0] - 1)], reverse

    keys = ids.new_empty(count, dtype=torch.int32 if bases[-1] <= 2**31 else torch.int64)
    fields["bases"] = torch.tensor(bases, device="cpu").to(ids.device, non_blocking=ids.is_cuda)
    step("make_keys", {**fields, "keys": keys}, KEY=keys.dtype)
    keys, reverse = torch.unique(keys, return_inverse=True)
    unique = ids.new_empty(keys.shape[0])
    step("spread_keys", {**fields, "keys": keys, "distinct": keys.shape[0], "unique": unique}, KEY=keys.dtype)
    return unique, reverse


def _find_reference(
    lengths: Tensor, new_offsets: Tensor, ids: Tensor, offsets: Tensor, edges: Tensor
) -> tuple[Tensor, Tensor]:
    bags, device = lengths.shape[0], ids.device
    first_bags = F.pad(edges, (1, 0)) * (bags // (len(edges) - 1))  # Run t + 1 is table t. Runs may be empty.
    first_bags = torch.cat([first_bags, first_bags.new_full((1,), bags)])
    runs = feature_of_ids(offsets, first_bags, len(ids)).int()

    ids, order = ids.sort()
    runs, regrouped = runs[order].sort(stable=True)
    ids, order = ids[regrouped], order[regrouped]
    fresh = torch.ones_like(ids, dtype=torch.bool)
    fresh[1:] = (ids[1:] != ids[:-1]) | (runs[1:] != runs[:-1])
    reverse = torch.empty_like(order)
    reverse[order] = fresh.cumsum(0) - 1
    firsts = fresh.nonzero()[:, 0]

    starts = torch.searchsorted(runs[firsts], torch.arange(len(first_bags), device=device, dtype=torch.int32))
    bag = torch.arange(bags, device=device)
    run = (torch.searchsorted(first_bags, bag, right=True) - 1).clamp(0, len(first_bags) - 2)
    distinct, places = starts.diff()[run], first_bags.diff()[run].clamp(min=1)
    lengths.copy_(distinct // places + (bag - first_bags[run] < distinct % places))
    new_offsets.copy_(F.pad(lengths.cumsum(0), (1, 0)) + starts[0])
    return ids[firsts], reverse


find_unique = Backends(partial(_find, _run_cuda), partial(_find, _run_cpu), _find_reference)
"""`find_unique(device, lengths, new_offsets, ids, offsets, edges)` gives the distinct ids, and each id's int64 place.

All are contiguous. The last two come from `checked_offsets`.
"""
