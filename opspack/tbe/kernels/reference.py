"""The embedding ops in plain PyTorch: for other devices, and for machines with no compiler."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import faults as record
from opspack.tbe import faults
from opspack.tbe.dynamic import hashing
from opspack.tbe.dynamic.layout import FRESH
from opspack.tbe.kernels.arguments import batch_size
from opspack.tbe.kernels.records import Cache, Gradient, Lookups, Sorted, Target
from opspack.tbe.layout import Layout
from opspack.tbe.rules import RULES, Rule, Step


class _Feature(NamedTuple):
    """The lookups of one feature that have a row."""

    number: int
    table: int
    columns: slice
    positions: Tensor
    rows: Tensor  # FRESH for an id that reads as its initial values.
    samples: Tensor
    factors: Tensor  # 1, or 1 over the bag's length.


def first_of(mask: Tensor) -> int | None:
    return int(mask.nonzero()[0]) if mask.any() else None


def bad_offset(offsets: Tensor, count: int) -> tuple[int, int, int] | None:
    """The kind of fault, the position and the value of the first, if there is one."""
    outside = (offsets < 0) | (offsets > count)
    if (at := first_of(outside | (offsets.diff(prepend=offsets[:1]) < 0))) is None:
        return None
    return faults.OFFSET_OUTSIDE if outside[at] else faults.OFFSET_DECREASES, at, int(offsets[at])


def _features(layout: Layout, lookups: Lookups, reporting: bool = False) -> Iterator[_Feature]:
    indices, offsets = lookups.indices.long(), lookups.offsets.long()
    batch, code, lengths = batch_size(layout, offsets), faults.first_code(layout), offsets.diff()
    if batch and (fault := bad_offset(offsets, len(indices))):
        record.report(code + fault[0], *fault[1:])
    for number, table in enumerate(layout.feature_tables):
        own_lengths = lengths[number * batch : (number + 1) * batch]
        samples = torch.repeat_interleave(own_lengths)
        positions = offsets[number * batch] + torch.arange(len(samples), device=indices.device)
        ids = indices[positions]
        good = (ids >= 0) & (ids < layout.tables[table].rows)
        if lookups.located is not None:
            good |= ids == FRESH
        if reporting and layout.bounds != "ignore" and (at := first_of(~good & (ids != -1))) is not None:
            record.report(code + faults.BAD_ID + table, int(positions[at]), int(ids[at]))
            reporting = False
        samples = samples[good]
        factors = 1 / own_lengths[samples].float() if layout.pooling == "mean" else torch.ones_like(samples).float()
        columns = slice(layout.columns[number], layout.columns[number] + layout.feature_dims[number])
        yield _Feature(number, table, columns, positions[good], ids[good], samples, factors)


def _bypass(cache: Cache | None) -> None:
    if cache is not None:
        cache.empty()


def _scales(lookups: Lookups, feature: _Feature) -> Tensor:
    return feature.factors if lookups.weights is None else feature.factors * lookups.weights[feature.positions]


def _read(layout: Layout, lookups: Lookups, feature: _Feature, tables: list[Tensor]) -> Tensor:
    rows = tables[feature.table][feature.rows.clamp(min=0)]
    if lookups.located is not None and feature.table in layout.dynamic:
        fresh = feature.rows == FRESH
        ids = hashing.joined(*lookups.located[1:, feature.positions[fresh]])
        rows[fresh] = hashing.initial_rows(layout.dynamic[feature.table], ids).to(rows.dtype)
    return rows


def _sum_by(index: Tensor, values: Tensor, count: int) -> Tensor:
    # A running sum in fp32 would lose digits on a hot row.
    values = values if values.device.type == "mps" else values.double()
    sums = values.new_zeros(count, values.shape[1])
    # Each is the form that adds in a fixed order on that device.
    sums = sums.index_add_(0, index, values) if values.is_cpu else sums.index_put_((index,), values, accumulate=True)
    return sums.float()


def forward(
    layout: Layout, lookups: Lookups, weight: Tensor, output: Tensor, version: str, cache: Cache | None
) -> None:
    _bypass(cache)
    tables = layout.split(weight.detach())
    output.zero_()
    for feature in _features(layout, lookups, reporting=True):
        rows = _read(layout, lookups, feature, tables)
        if layout.pooled:
            terms = rows.float() * _scales(lookups, feature)[:, None]
            output[:, feature.columns] = _sum_by(feature.samples, terms, len(output))
        else:
            output[feature.positions] = rows.to(output.dtype)


def weights_grad(
    layout: Layout, lookups: Lookups, weight: Tensor, output_grad: Tensor, result: Tensor, cache: Cache | None
) -> None:
    _bypass(cache)
    tables = layout.split(weight.detach())
    for feature in _features(layout, lookups):
        rows = _read(layout, lookups, feature, tables)
        products = rows.float() * output_grad[feature.samples, feature.columns].float()
        result[feature.positions] = products.sum(1) * feature.factors


def _write_sorted(result: Sorted, tables: Tensor, entries: Tensor, scales: Tensor) -> None:
    order = (tables if result.raw else tables << 32 | entries[:, 0]).argsort(stable=True)
    result.entries.zero_()[: len(order)] = entries[order]
    if result.scales.numel():
        result.scales.zero_()[: len(order)] = scales[order]
    counts = torch.bincount(tables, minlength=len(result.segments))
    result.segments.copy_(torch.stack([counts.cumsum(0) - counts, counts], 1))


def sort(layout: Layout, lookups: Lookups, result: Sorted) -> None:
    pieces = []
    for f in _features(layout, lookups):
        sources = f.samples * len(layout.feature_tables) + f.number if layout.pooled else f.positions
        if layout.unit:
            sources = ((f.samples if layout.pooled else f.positions) * layout.width + f.columns.start) // layout.unit
        if lookups.sources is not None:
            sources = lookups.sources[f.positions].long()
        halves = () if lookups.located is None else lookups.located[1:, f.positions].long()
        trained = (f.rows != (layout.uses[f.number].padding if layout.uses else -1)) & layout.tables[f.table].trainable
        piece = torch.full_like(f.rows, f.table), torch.stack([f.rows, sources, *halves], 1), _scales(lookups, f)
        pieces.append([tensor[trained] for tensor in piece])
    _write_sorted(result, *map(torch.cat, zip(*pieces, strict=True)))


def _tables_of(lookups: Sorted) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Each table's number, its first entry, its entries as int64, and their scales."""
    for table, (start, count) in enumerate(lookups.segments.tolist()):
        scales = lookups.scales[start : start + count] if lookups.scales.numel() else lookups.scales.new_ones(count)
        yield table, start, lookups.entries[start : start + count].long(), scales


def merge(first: Sorted, second: Sorted, source_shift: int, merged: Sorted) -> None:
    pieces = [
        (
            torch.full_like(entries[:, 0], table),
            entries + entries.new_tensor([0, shift, 0, 0][: entries.shape[1]]),
            scales,
        )
        for lookups, shift in ((first, 0), (second, source_shift))
        for table, _, entries, scales in _tables_of(lookups)
    ]
    _write_sorted(merged, *map(torch.cat, zip(*pieces, strict=True)))


def _round_to(values: Tensor, dtype: torch.dtype, counters: Tensor | None, first_row: int, rows: Tensor) -> Tensor:
    """Rounds fp32 `rows` of a table to `dtype`: to nearest, or, given the step and seed, at random and without bias."""
    nearest = values.to(dtype)
    if counters is None or dtype == torch.float32:
        return nearest
    noise = (rows[:, None] + first_row) * 0x9E3779B1 + torch.arange(values.shape[1], device=values.device) * 0x632BE5AB
    for salt in counters[1], counters[0], 0:
        noise = (noise + salt) & 0xFFFFFFFF
        noise = (noise ^ noise >> 16) * 0x45D9F3B & 0xFFFFFFFF
    error = values - nearest.float()
    other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    return torch.where((noise >> 8) / 2**24 < error / (other.float() - nearest.float()), other, nearest)


def update_rows(
    rule: Rule,
    step: Step,
    table: Tensor,
    states: list[Tensor],
    rows: Tensor,
    g: Tensor,
    counters: Tensor | None,
    first_row: int,
) -> None:
    """Applies a rule to distinct `rows` of one table. With `counters`, rounding is stochastic."""
    w, *own_states = (tensor[rows].float() for tensor in (table, *states))
    rule.formula(step, w, g, *own_states)
    table[rows] = _round_to(w, table.dtype, counters, first_row, rows)
    for state, values in zip(states, own_states, strict=True):
        state[rows] = values


def update(layout: Layout, gradient: Gradient, target: Target, cache: Cache | None) -> None:
    _bypass(cache)
    grad, features = gradient.output_grad, len(layout.feature_tables) if layout.pooled else 1
    columns = torch.tensor(layout.columns, device=grad.device)
    step = None if target.settings is None or target.counters is None else Step.next(target.settings, target.counters)
    # Like the kernels, this leaves the version counters to its caller.
    flats = [flat.data for flat in (target.weight, *target.element_states) if flat is not None]
    for table, start, entries, scales in _tables_of(gradient.lookups):
        if not layout.tables[table].trainable:
            continue
        rows, runs = entries[:, 0].unique_consecutive(return_inverse=True)
        sources = entries[:, 1:]
        own_columns = columns[sources % features] + torch.arange(layout.tables[table].dim, device=grad.device)
        terms = grad[sources // features + own_columns // layout.width, own_columns % layout.width]
        g = _sum_by(runs, terms.float() * scales[:, None], len(rows))
        if gradient.factor is not None:
            g *= gradient.factor
        if step is None:
            assert target.row_state is not None
            sizes = g.square() if target.rule == "Norm2" else g.abs()
            target.row_state[start : start + len(rows)] = sizes.amax(1) if target.rule == "NormMax" else sizes.sum(1)
            continue
        weight, *states = (layout.view(flat, table) for flat in flats)
        if target.row_state is not None:
            states.append(target.row_state.narrow(0, layout.first_rows[table], len(weight)))
        own = step._replace(lr=step.lr * layout.tables[table].lr_scale)
        counters = target.counters if target.stochastic else None
        update_rows(RULES[target.rule], own, weight, states, rows, g, counters, layout.first_rows[table])
