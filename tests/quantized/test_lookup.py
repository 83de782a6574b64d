"""The lookup against `F.embedding_bag` on tables that NumPy has decoded."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opspack
from tests.quantized import plain
from tests.tbe import plain as tbe

SHAPES = [(50, 24, "int8"), (9, 7, "int4")]
ROWS = [50, 9]


@pytest.mark.parametrize(
    ("formats", "dims", "pooling", "weighted", "dtype"),
    [
        (plain.FORMATS, [1, 6, 7, 12, 48, 128, 1028, 4100], "sum", False, torch.float32),
        (["int8", "int4", "fp16"], [8, 16, 96, 248, 520], "mean", True, torch.float16),
        (["int2", "bf16", "fp32"], [4, 20, 128], "sum", True, torch.bfloat16),
    ],
)
def test_every_format_and_width_in_one_module(backend, formats, dims, pooling, weighted, dtype):
    shapes = [(11, dim, format) for format in formats for dim in dims]
    module = plain.build(shapes, backend, pooling=pooling, output_dtype=dtype)
    indices, offsets = tbe.draw([11] * len(shapes), 5, 9, backend)
    weights = torch.randn(len(indices), device=backend) if weighted else None
    plain.check_lookup(module, indices, offsets, weights, pooling=pooling)


@pytest.mark.parametrize("dim", [1, 7, 44, 128, 1028])
def test_no_pooling_is_exact(backend, dim):
    module = plain.build([(11, dim, format) for format in plain.FORMATS], backend, pooling="none")
    indices, offsets = tbe.draw([11] * 6, 3, 5, backend)
    indices[::5] = -1
    expected = tbe.lookup(plain.tables_of(module), indices, offsets, pooling="none")
    assert torch.equal(module(indices, offsets), expected.float())


@given(batch=st.integers(0, 70), longest=st.sampled_from([0, 1, 3, 40]), features=st.permutations([0, 1, 0, 0, 1]))
def test_shared_tables_and_ragged_bags(backend, batch, longest, features):
    module = plain.build(SHAPES, backend, feature_table_map=features, pooling="mean")
    indices, offsets = tbe.draw([ROWS[table] for table in features], batch, longest, backend)
    indices[1::7] = -1
    plain.check_lookup(module, indices, offsets, features=features, pooling="mean")


@pytest.mark.parametrize("lengths", [[[0, 5000, 1], [2, 0, 700]], [[1] * 2500, [0] * 2499 + [300]]])
def test_long_bags_and_long_batches(backend, lengths):
    plain.check_lookup(plain.build(SHAPES, backend), *tbe.draw(ROWS, len(lengths[0]), 0, backend, lengths))


@pytest.mark.parametrize("copies", [50, 200])
def test_many_features(backend, copies):
    """With more of them, a launch of its own cuts the work."""
    module = plain.build(SHAPES * copies, backend)
    plain.check_lookup(module, *tbe.draw(ROWS * copies, 3, 4, backend))


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_empty_and_unclaimed_lookups(backend, pooling):
    module = plain.build([(50, 7, "int8"), (9, 7, "int4")], backend, pooling=pooling)
    for batch in 0, 3:
        plain.check_lookup(module, *tbe.draw(ROWS, batch, 0, backend), pooling=pooling)
    indices, offsets = torch.arange(8, device=backend), torch.tensor([2, 3, 6], device=backend)
    output, expected = module(indices, offsets), tbe.lookup(plain.tables_of(module), indices, offsets, pooling=pooling)
    if pooling == "none":
        expected = torch.nn.functional.pad(expected, (0, 0, 2, 2))
    tbe.assert_close(output, expected)


def test_strides_and_integer_widths(backend):
    module = plain.build(SHAPES, backend)
    indices, offsets = tbe.draw(ROWS, 6, 5, backend)
    weights = torch.randn(len(indices), device=backend, dtype=torch.float16)
    strided = [tensor.repeat_interleave(2)[1::2] for tensor in (indices.int(), offsets, weights)]
    plain.check_lookup(module, *strided)
    plain.check_lookup(module, torch.cat([indices[:1], indices])[1:], offsets.int())


@pytest.mark.parametrize("size", [1e-7, 1e4])
@pytest.mark.parametrize("factor", [None, 1e-25, 1e25])
def test_whole_range_of_scales_and_weights(backend, size, factor):
    module = plain.build(SHAPES, backend)
    for table in module.tables:
        module.load_packed(
            table.name, plain.pack(torch.randn(table.rows, table.dim) * size, module.formats[table.name])
        )
    indices, offsets = tbe.draw(ROWS, 6, 5, backend)
    weights = factor and torch.full((len(indices),), factor, device=backend)
    expected = tbe.lookup(plain.tables_of(module), indices, offsets) / size
    tbe.assert_close((module(indices.int(), offsets, weights).double() / size / (factor or 1)).float(), expected, 5)


def test_padding_reads_no_row_and_no_weight(backend):
    module = plain.build(SHAPES, backend)
    module.weight.fill_(255)
    indices, offsets = torch.tensor([-1, -1], device=backend).int(), torch.arange(3, device=backend)
    assert not module(indices, offsets, torch.full((2,), torch.nan, device=backend)).any()


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("bad", [9, -5, 2**32 + 2])
def test_bad_ids(backend, pooling, bad):
    shapes = [(50, 7, "int8"), (9, 7, "int4")]
    indices, offsets = torch.tensor([9, 1, 2, bad, 3], device=backend), torch.tensor([0, 2, 5], device=backend)
    words = rf"indices\[3\] = {bad} is no row of table 't1'"
    with pytest.raises(IndexError, match=words):
        plain.build(shapes, backend, pooling=pooling)(indices, offsets)
        opspack.check()
    with pytest.warns(RuntimeWarning, match=words):
        plain.check_lookup(
            plain.build(shapes, backend, pooling=pooling, bounds="warn"), indices, offsets, pooling=pooling
        )
        opspack.check()
    plain.check_lookup(
        plain.build(shapes, backend, pooling=pooling, bounds="ignore"), indices, offsets, pooling=pooling
    )
    assert indices[3] == bad


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize(
    ("offsets", "words"),
    [([0, 4, 2, 5, 5], r"\[2\] = 2"), ([-1, 1, 2, 3, 5], r"\[0\] = -1"), ([0, 1, 2, 3, 8], r"\[4\] = 8")],
)
def test_bad_offsets(backend, pooling, offsets, words):
    module = plain.build([(50, 7, "int8"), (9, 7, "int4")], backend, pooling=pooling, bounds="ignore")
    with pytest.raises(ValueError, match="offsets" + words):
        module(torch.arange(5, device=backend), torch.tensor(offsets, device=backend))
        opspack.check()


def test_bad_arguments():
    module, (indices, offsets) = plain.build(SHAPES), tbe.draw(ROWS, 3, 4)
    with pytest.raises(ValueError, match="offsets has 6 entries"):
        module(indices, offsets[:-1])
    with pytest.raises(TypeError, match="indices must be"):
        module(indices.float(), offsets)
    weights = torch.ones(len(indices), requires_grad=True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        module(indices, offsets, weights)
    with torch.no_grad():
        torch.testing.assert_close(module(indices.int(), offsets, weights), module(indices, offsets))


def test_table_past_4_gib(device):
    """Built with `to_empty`, so that only the pages in use take memory."""
    rows = 2**32 // 132 + 1000
    tables = [opspack.Table("t0", rows, 128), opspack.Table("t1", 9, 7)]
    module = plain.QuantizedTableBatchedEmbedding(tables, {"t0": "int8", "t1": "int4"}, device="meta")
    module.to_empty(device=device)
    indices, values = torch.tensor([0, rows // 2, rows - 1, 8], device=device).int(), torch.randn(4, 128, device=device)
    module.update_rows("t0", indices[:3], values[:3])
    # Idle lanes read row 0 and scale it by zero, which initcheck reports if that row was never written.
    module.update_rows("t1", indices[[0, 3]], values[2:, :7])
    first, second = plain.pack(values[:3], "int8"), plain.pack(values[3:, :7], "int4")
    expected = torch.cat([plain.unpack(first, "int8", 128).sum(0), plain.unpack(second, "int4", 7)[0]])
    tbe.assert_close(module(indices, torch.tensor([0, 3, 4], device=device)).cpu(), expected[None], 3)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_full_grid_is_right_and_repeats(format):
    module = plain.build([(5000, 128, format), (70, 32, format), (3000, 128, format)], "cuda")
    lengths = (torch.empty(3, 20_000).exponential_() * torch.tensor([[20], [1], [3]])).long()
    batch = tbe.draw([5000, 70, 3000], 20_000, 0, "cuda", lengths)
    plain.check_lookup(module, *batch)
    assert torch.equal(module(*batch), module(*batch))
