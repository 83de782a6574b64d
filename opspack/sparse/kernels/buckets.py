"""Partitions ids by rank. See `csrc/sparse/bucketize.h`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.jagged.faults import report_first
from opspack.jagged.kernels import scan
from opspack.jagged.kernels.offsets import ints_fields
from opspack.runtime import cpu, cuda
from opspack.runtime.dispatch import Backends
from opspack.runtime.faults import slot
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, maximum, minimum, threads
from opspack.runtime.sources import Define, constants
from opspack.sparse import faults

_C = constants("sparse/bucketize.cu")
_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}


class Request(NamedTuple):
    lengths: Tensor
    ids: Tensor
    weights: Tensor | None
    block_sizes: Tensor
    batch_sizes: Tensor | None
    boundaries: Tensor | None
    block_counts: Tensor | None
    keeps_ids: Tensor | None
    world: int
    keeps_all_ids: bool


class Result(NamedTuple):
    """A tensor that is not wanted is empty."""

    lengths: Tensor
    ids: Tensor
    weights: Tensor
    positions: Tensor
    places: Tensor
    ranks: Tensor


def _offsets(lengths: Tensor) -> Tensor:
    offsets = lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int64)
    scan.cumsum(lengths.device, offsets, lengths, "complete")
    return offsets


def _word_bytes(r: Request) -> int:
    if r.weights is None or not r.weights.numel():
        return 4
    return math.gcd(8, r.weights.element_size())


def _defines(r: Request) -> dict[str, Define]:
    return {"ID_BYTES": r.ids.element_size(), "LENGTH": r.lengths.dtype, "WORD": _WORDS[_word_bytes(r)]}


def _fields(out: Result, r: Request, tile: int, tiles: int, counts: Tensor | None, places: Tensor | None) -> Fields:
    """It also makes the workspaces that both devices need, and the offsets."""
    count, bags, features = r.ids.shape[0], r.lengths.shape[0], r.block_sizes.shape[0]
    return {
        "new_lengths": out.lengths.zero_(),
        "new_ids": out.ids,
        "new_weights": out.weights,
        "new_positions": out.positions,
        "places": out.places if out.places.shape[0] else None,
        "ranks": out.ranks,
        "routed": r.ids.new_empty(count),
        "positions": r.ids.new_empty(count) if out.positions.shape[0] else None,
        "counts": counts,
        "places_of_shares": places,
        "lengths": r.lengths,
        "offsets": _offsets(r.lengths),
        "ids": r.ids,
        "weights": r.weights,
        "batch_offsets": None if r.batch_sizes is None else _offsets(r.batch_sizes),
        "keeps_ids": r.keeps_ids,
        "block_sizes": ints_fields(r.block_sizes),
        "block_counts": ints_fields(r.block_counts),
        "boundaries": ints_fields(r.boundaries),
        "keeps_all_ids": r.keeps_all_ids,
        "count": count,
        "bags": bags,
        "features": features,
        "batch": bags // features,
        "world": r.world,
        "weight_words": out.weights.nbytes // maximum(count, 1) // _word_bytes(r),
        "tile": tile,
        "tiles": tiles,
        "fault": slot(r.ids.device),
        "code": faults.BUCKETIZE,
    }


def _bucketize_cuda(out: Result, r: Request) -> None:
    device, defines = r.ids.device, _defines(r)
    tile = 256 * (r.world // 64 + 1)  # So there are at most a quarter as many shares as ids.
    tiles = ceil_div(r.ids.shape[0], tile)
    counts, places = (r.ids.new_empty((r.world + 1) * tiles, dtype=torch.int64) for _ in range(2))
    fields = _fields(out, r, tile, tiles, counts, places)
    route, move = (
        cuda.kernel(device, "sparse/bucketize.cu", name, fields, **defines) for name in ("route_ids", "move_ids")
    )
    blocks, checkers = ceil_div(tiles, _C.kThreads // _C.kWarp), r.lengths.shape[0] // (8 * _C.kThreads) + 1
    route(maximum(blocks, minimum(checkers, 1024)), _C.kThreads)
    scan.cumsum(device, places, counts, "exclusive")
    move(blocks, _C.kThreads)


def _bucketize_cpu(out: Result, r: Request) -> None:
    count = r.ids.shape[0]
    tiles = minimum(4 * threads(), count // (1 << 14) + 1)
    fields = _fields(out, r, ceil_div(count, tiles), tiles, None, None)
    cpu.kernel("sparse/bucketize.cpp", "bucketize", fields, **_defines(r))()


def _divide(ids: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder of int64s that are read as unsigned."""
    quotient = (ids >> 1 & (2**63 - 1)) // divisor * 2
    rest = ids - quotient * divisor
    carry = (rest >= divisor) | (rest < 0)
    return quotient + carry, rest - carry * divisor


def _check_reference(r: Request) -> None:
    code, total = faults.BUCKETIZE, r.lengths.long().clamp(max=len(r.ids) + 1).sum()  # No sum wraps round.
    report_first(code + faults.BAD_LENGTH, r.lengths < 0, r.lengths)
    report_first(code + faults.TOO_MANY_IDS, total > len(r.ids), total, len(r.ids))
    report_first(code + faults.BAD_BLOCK_SIZE, r.block_sizes < 0, r.block_sizes)
    if r.block_counts is not None:
        blocks = r.block_counts.long()
        report_first(code + faults.BAD_BLOCK_COUNT, (blocks < 1) | (blocks >= 2**31) | (blocks % r.world != 0), blocks)
    if r.batch_sizes is not None:
        bags = r.batch_sizes.long().clamp(max=len(r.lengths) + 1).sum()
        report_first(code + faults.BAD_BATCH_SIZE, r.batch_sizes < 0, r.batch_sizes)
        report_first(code + faults.BATCH_MISMATCH, bags != len(r.lengths), bags, len(r.lengths))


def _route_reference(r: Request, ids: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The rank and the new id."""
    size = r.block_sizes.long()[features]
    world = torch.full_like(size, r.world)
    blocks = world if r.block_counts is None else r.block_counts.long()[features]
    turn, hashed = _divide(ids, blocks)
    if r.boundaries is None:
        block, _ = _divide(ids, size.clamp(min=1))
        inside = (size > 0) & (block >= 0) & (block < blocks)
        ranks = torch.where(inside, block, hashed) // (blocks // world)
        return ranks, torch.where(inside, ids - ranks * (blocks // world) * size, turn)
    boundaries = r.boundaries.long().view(-1, r.world + 1)[features]
    key = torch.where(size > 0, ids, hashed * (boundaries[:, -1] // blocks))
    ranks = (boundaries <= key[:, None]).sum(1) - 1
    inside, (lap, spare_rank) = (ranks >= 0) & (ranks < r.world), _divide(key, world)
    ranks = torch.where(inside, ranks, spare_rank)
    within = torch.where(inside, ids - boundaries.gather(1, ranks[:, None])[:, 0], lap)
    return ranks, torch.where(size > 0, within, turn)


def _bucketize_reference(out: Result, r: Request) -> None:
    _check_reference(r)
    count, bags, device = len(r.ids), len(r.lengths), r.ids.device
    batch_sizes = torch.full_like(r.block_sizes, bags // len(r.block_sizes)) if r.batch_sizes is None else r.batch_sizes
    bag = torch.repeat_interleave(r.lengths.long())
    features, held = torch.repeat_interleave(batch_sizes.long())[bag], len(bag)
    ids = r.ids[:held].long()
    ranks, routed = _route_reference(r, ids & (2**32 - 1) if r.ids.dtype == torch.int32 else ids, features)
    if r.keeps_all_ids or r.keeps_ids is not None:
        routed = ids if r.keeps_all_ids or r.keeps_ids is None else torch.where(r.keeps_ids[features], ids, routed)
    out.lengths.copy_(torch.bincount(ranks * bags + bag, minlength=r.world * bags))
    out.ranks.fill_(r.world)[:held] = ranks
    order = out.ranks.argsort(stable=True)
    out.ids.copy_(torch.cat([routed, r.ids[held:]])[order])
    if r.weights is not None:
        out.weights.copy_(r.weights[order])
    if len(out.positions):
        starts = torch.cat([(r.lengths.cumsum(0) - r.lengths)[bag], bag.new_full((count - held,), held)])
        out.positions.copy_((torch.arange(count, device=device) - starts)[order])
    if len(out.places):
        out.places.copy_(order.argsort())


bucketize = Backends(_bucketize_cuda, _bucketize_cpu, _bucketize_reference)
"""`bucketize(device, result, request)`"""
