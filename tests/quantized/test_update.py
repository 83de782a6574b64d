"""In-place updates against a loop that copies one row at a time."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opspack
from opspack.quantized import emb_inplace_update
from tests.quantized import plain

SHAPES = [(10, 248, "int4"), (7, 5, "int8"), (3, 6, "fp16"), (12, 7, "int2"), (4, 300, "fp32"), (5, 8, "bf16")]


@given(alignment=st.sampled_from([1, 4, 16]), count=st.sampled_from([0, 1, 9, 400]), ends=st.booleans())
def test_last_duplicate_wins(backend, alignment, count, ends):
    described, views = plain.describe(SHAPES, alignment, backend)
    *updates, offsets = plain.draw_updates(views, count)
    expected = plain.updated(views, *updates, offsets)
    emb_inplace_update(*described, *updates, offsets if ends else offsets[:-1], alignment)
    assert plain.same(views, expected)


def test_many_updates_on_many_threads(device):
    described, views = plain.describe([(3000, 248, "int4"), (2, 248, "int4"), (900, 60, "int8")], 16, device)
    updates, threads = plain.draw_updates(views, 20_000), torch.get_num_threads()
    expected = plain.updated(views, *updates)
    torch.set_num_threads(3)
    try:
        emb_inplace_update(*described, *updates, 16)
    finally:
        torch.set_num_threads(threads)
    assert plain.same(views, expected)


def test_two_buffers_and_a_shared_table(backend):
    home = 0 if backend == "cuda" else 3
    described, views = plain.describe(SHAPES[:4], 16, backend, [home, 1, home, 2])
    features = torch.tensor([0, 1, 2, 3, 1], device=backend)
    dims = torch.nn.functional.pad(described[5].diff()[features].cumsum(0), (1, 0))
    payload, tables, rows, offsets = plain.draw_updates(views, 200)
    expected = plain.updated(views, payload, tables, rows, offsets)
    tables[100:][tables[100:] == 1] = 4
    emb_inplace_update(*described[:2], *(t[features] for t in described[2:5]), dims, payload, tables, rows, offsets, 16)
    assert plain.same(views, expected)


@pytest.mark.parametrize("argument", range(2, 10))
def test_strides_and_integer_widths(backend, argument):
    described, views = plain.describe(SHAPES, 1, backend)
    arguments = [*described, *plain.draw_updates(views, 30)]
    expected = plain.updated(views, *arguments[6:])
    other = {torch.int32: torch.int64, torch.int64: torch.int32}.get(arguments[argument].dtype, torch.uint8)
    arguments[argument] = arguments[argument].to(other).repeat_interleave(2)[1::2]
    emb_inplace_update(*arguments)
    assert plain.same(views, expected)


def test_payload_inside_the_table(backend):
    described, (view,) = plain.describe([(10, 248, "int4")], 16, backend)
    expected, rows = view.flip(0), torch.arange(10, device=backend)
    emb_inplace_update(*described, described[0], torch.zeros_like(rows).int(), 9 - rows, rows * 128, 16)
    assert torch.equal(view, expected)


@pytest.mark.parametrize(
    ("argument", "position", "value", "error", "words"),
    [
        (8, 1, 12, IndexError, r"update_row_indices\[1\] = 12"),
        (8, 1, 10, IndexError, r"update_row_indices\[1\] = 10"),
        (8, 1, -1, IndexError, r"update_row_indices\[1\] = -1"),
        (8, 1, 2**57, IndexError, rf"update_row_indices\[1\] = {2**57}"),
        (7, 1, 2, IndexError, r"update_table_indices\[1\] = 2"),
        (7, 1, -1, IndexError, r"update_table_indices\[1\] = -1"),
        (9, 1, 257, ValueError, r"update_offsets\[1\] = 257"),
        (9, 1, -1, ValueError, r"update_offsets\[1\] = -1"),
        (4, 0, 9, ValueError, "update 1 is for table 0"),
        (3, 0, 10**6, ValueError, "update 1 is for table 0"),
        (3, 0, -128, ValueError, "update 1 is for table 0"),
        (5, 0, 500, ValueError, "update 1 is for table 0"),
    ],
)
def test_bad_update_harms_no_row(backend, argument, position, value, error, words):
    described, views = plain.describe([(10, 248, "int4")] * 2, 16, backend)
    payload = torch.randint(256, (3 * 128,), dtype=torch.uint8)
    updates = payload, torch.tensor([1, 0, 1]).int(), torch.tensor([4, 5, 6]), torch.arange(3) * 128
    expected = plain.updated(views, *updates, skip=[1] if plain.skips_bad_updates(backend) else range(3))
    arguments = [*described, *(tensor.to(backend) for tensor in updates)]
    arguments[argument][position] = value
    with pytest.raises(error, match=words):
        emb_inplace_update(*arguments, 16)
        opspack.check()
    assert plain.same(views, expected)


def test_payload_of_the_wrong_size(backend):
    described, views = plain.describe([(10, 248, "int4")], 16, backend)
    payload, tables, rows, offsets = plain.draw_updates(views, 1)
    before = views[0].clone()
    for bad, ends, words in (payload[:-1], offsets, "no room"), (payload.repeat(2), offsets * 2, "the 128 bytes"):
        with pytest.raises(ValueError, match=words):
            emb_inplace_update(*described, bad, tables, rows, ends, 16)
            opspack.check()
    assert torch.equal(views[0], before)


def test_rows_per_table_guards_the_padding(backend):
    described, views = plain.describe([(10, 8, "int4")] * 2, 1, backend)
    payload, tables, rows, offsets = plain.draw_updates(views, 1)
    before, limits = described[0].clone(), torch.tensor([10, 10], device=backend)
    with pytest.raises(IndexError, match=r"update_row_indices\[0\] = 12"):
        emb_inplace_update(*described, payload, tables, rows.fill_(12), offsets, rows_per_table=limits)
        opspack.check()
    assert torch.equal(described[0], before)


def test_cache_is_written_on_cuda_alone(device):
    described, views = plain.describe([(10, 24, "int4"), (10, 24, "int4")], 16, device, [2, 1])
    with torch.device(device):
        cache, payload = torch.zeros(4, 32, dtype=torch.uint8), torch.randint(1, 256, (4, 16), dtype=torch.uint8)
        updates = payload.flatten(), torch.tensor([0, 0, 1, 0]), torch.tensor([3, 4, 3, 3]), torch.arange(4) * 16
        locations = torch.tensor([2, -1, 1, 2])
    expected, expected_cache = plain.updated(views, *updates), cache.clone()
    emb_inplace_update(*described, *updates, 16, cache, locations)
    if device == "cuda":
        expected_cache[2, :16] = payload[3]
        with pytest.raises(IndexError, match=r"lxu_cache_locations\[1\] = 4"):
            emb_inplace_update(*described, *updates, 16, cache, locations.where(locations >= 0, 4))
            opspack.check()
    assert plain.same([*views, cache], [*expected, expected_cache])


@pytest.mark.parametrize(
    ("argument", "change", "error", "words"),
    [
        (0, lambda t: t[::2], ValueError, "dev_weights must be contiguous"),
        (4, lambda t: t[1:], ValueError, r"weights_tys must have shape \[6\]"),
        (6, lambda t: t.float(), TypeError, "update_weights must be torch.uint8"),
        (7, lambda t: t[1:], ValueError, r"update_table_indices must have shape \[5\]"),
        (9, lambda t: t[2:], ValueError, "update_offsets has 4 entries for 5 updates"),
        (10, lambda _: 0, ValueError, "row_alignment is 0"),
    ],
)
def test_bad_arguments(argument, change, error, words):
    described, views = plain.describe(SHAPES)
    arguments = [*described, *plain.draw_updates(views, 5), 1]
    arguments[argument] = change(arguments[argument])
    with pytest.raises(error, match=words):
        emb_inplace_update(*arguments)


@pytest.mark.parametrize("packed", [False, True])
def test_module_rows(backend, packed):
    module = plain.build(SHAPES, backend)
    place, expected = module.weight.data_ptr(), [module.table(table.name).cpu().clone() for table in module.tables]
    for table, own in zip(module.tables, expected, strict=True):
        rows, values = torch.randint(table.rows, (9,)), torch.randn(table.dim, 9).t()
        payload = plain.pack(values, module.formats[table.name])
        for row, new in zip(rows, payload, strict=True):
            own[row, : len(new)] = new
        if packed:
            module.update_packed_rows(table.name, rows.int(), torch.nn.functional.pad(payload, (0, -len(new) % 16)))
        else:
            module.update_rows(table.name, rows, values.double().requires_grad_())
        module.update_rows(table.name, rows[:0], values[:0])
    assert plain.same([module.table(table.name) for table in module.tables], expected)
    assert module.weight.data_ptr() == place


@pytest.mark.parametrize("bad", [10, 12, -1])
def test_module_refuses_a_bad_row(backend, bad):
    module = plain.build(SHAPES, backend)
    values, expected = torch.randn(2, 248), module.weight.cpu().clone()
    if plain.skips_bad_updates(backend):
        start = module.table("t0")[3].storage_offset()
        expected[start : start + 128] = plain.pack(values[:1], "int4")
    with pytest.raises(IndexError, match=rf"rows\[1\] = {bad} is no row of table 't0'; use numbers from 0 to 9"):
        module.update_rows("t0", torch.tensor([3, bad]), values)
        opspack.check()
    assert torch.equal(module.weight.cpu(), expected)


def test_module_refuses_bad_arguments():
    module, rows = plain.build(SHAPES), torch.tensor([1, 2])
    before = module.weight.clone()
    with pytest.raises(KeyError, match="no table named 'user'"):
        module.update_rows("user", rows, torch.randn(2, 248))
    with pytest.raises(ValueError, match=r"values must have shape \[2, 248\], got \[2, 247\]"):
        module.update_rows("t0", rows, torch.randn(2, 247))
    with pytest.raises(TypeError, match="rows must be a tensor, got list"):
        module.update_rows("t0", [1, 2], torch.randn(2, 248))
    with pytest.raises(TypeError, match="values must be"):
        module.update_rows("t0", rows, torch.ones(2, 248, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"packed has rows of 127 bytes, but table 't0' \(int4, dim 248\) has 128"):
        module.update_packed_rows("t0", rows, torch.ones(2, 127, dtype=torch.uint8))
    assert torch.equal(module.weight, before)
