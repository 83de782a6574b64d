"""Accumulated gradients are merged in tiles, so these tables have more entries than one holds."""

import pytest
import torch

from opspack.tbe import ops

COUNTS = [(0, 0), (9000, 3), (0, 4000), (5000, 7000), (1, 0), (2816, 2816), (40, 40)]


def sorted_batch(counts, rows, columns, scaled, first_source):
    """Each table's entries are followed by a gap, as padding leaves one."""
    starts = torch.tensor([0, *counts]).add(torch.arange(len(counts) + 1).clamp(max=1) * 5).cumsum(0)
    entries = torch.randint(1000, (int(starts[-1]), columns), dtype=torch.int32)
    entries[:, 1] = torch.arange(len(entries)) + first_source
    for start, count in zip(starts.tolist(), counts, strict=False):
        entries[start : start + count, 0] = torch.randint(rows, (count,)).sort().values
    segments = torch.stack([starts[:-1], torch.tensor(counts)], 1).int()
    return [entries, torch.rand(len(entries) if scaled else 0), segments]


def table_of(batch, table):
    entries, scales, segments = (tensor.cpu() for tensor in batch)
    start, count = segments[table].tolist()
    return entries[start : start + count].clone(), scales[start : start + count] if len(scales) else torch.ones(count)


@pytest.mark.parametrize("scaled", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (7, 2), (2**31 - 1, 2), (50, 4)])
def test_a_merge_is_a_stable_sort_of_both(backend, rows, columns, scaled):
    torch.manual_seed(0)
    halves = [sorted_batch([pair[n] for pair in COUNTS], rows, columns, scaled[n], 10**6 * n) for n in range(2)]
    merged = ops.merge(*([tensor.to(backend) for tensor in half] for half in halves), 17)
    for table in range(len(COUNTS)):
        (first, first_scales), (second, second_scales) = (table_of(half, table) for half in halves)
        second[:, 1] += 17
        entries, scales = torch.cat([first, second]), torch.cat([first_scales, second_scales])
        # Raw entries have no rows yet, and stay in the order of their lookups.
        order = entries[:, 0].argsort(stable=True) if columns == 2 else torch.arange(len(entries))
        torch.testing.assert_close(table_of(merged, table), (entries[order], scales[order]), rtol=0, atol=0)
