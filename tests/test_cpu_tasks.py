"""CPU kernels at sizes that they cut into several tasks, on several threads. The other tests use one of each."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opspack
from tests.tbe import plain

SEGMENTS = 30_000


@pytest.fixture(autouse=True)
def _three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def offsets_of(lengths):
    return F.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)


def positions(lengths):
    return torch.arange(lengths.sum()) - offsets_of(lengths)[:-1].repeat_interleave(lengths)


@st.composite
def segment_lengths(draw):
    """Short ones, with a stretch of empty ones and one that is longer than a task."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    lengths = torch.randint(draw(st.sampled_from([2, 5, 40])), (SEGMENTS,))
    empty = draw(st.integers(0, SEGMENTS))
    lengths[empty : empty + 5000] = 0
    lengths[draw(st.sampled_from([0, SEGMENTS // 2, -1]))] = draw(st.sampled_from([0, 70_000]))
    return lengths.to(draw(st.sampled_from([torch.int32, torch.int64])))


@given(segment_lengths())
def test_short_runs_leave_their_neighbours_alone(lengths):
    offsets, total, picks = offsets_of(lengths), int(lengths.sum()), torch.randperm(SEGMENTS).to(lengths.dtype)
    values, picked = torch.randint(2**40, (total,)), lengths[picks]
    rows = offsets[picks].repeat_interleave(picked) + positions(picked)
    assert torch.equal(opspack.asynchronous_complete_cumsum(lengths), offsets)
    assert torch.equal(opspack.offsets_range(offsets[:-1], total), positions(lengths))
    assert torch.equal(opspack.expand_into_jagged_permute(picks, offsets, offsets_of(picked), total), rows)
    assert torch.equal(opspack.permute_1D_sparse_data(picks, lengths, values)[1], values[rows])
    assert torch.equal(opspack.invert_permute(picks), picks.argsort())

    mask = torch.rand(total) < 0.6
    assert torch.equal(opspack.masked_select_jagged_1d(values, lengths, mask)[0], values[mask])
    padded = torch.full((SEGMENTS, 7), -1)
    padded[torch.arange(7) < lengths[:, None]] = values[positions(lengths) < 7]
    assert torch.equal(opspack.jagged_1d_to_dense(values, offsets, 7, -1), padded)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_prefix_sum_of_any_terms(dtype):
    """Negative and large terms take the loop that checks each."""
    highest, terms = torch.iinfo(dtype).max, torch.randint(-9, 10, (300_000,), dtype=dtype)
    assert torch.equal(opspack.asynchronous_inclusive_cumsum(terms), terms.cumsum(0))
    terms.zero_()[5], terms[-2] = highest - 1, 1
    assert opspack.asynchronous_complete_cumsum(terms)[-1] == highest
    terms[-1] = 1
    with pytest.raises(OverflowError, match="entry 299999 of t_in"):
        opspack.asynchronous_complete_cumsum(terms)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("at", [5, 150_001, 299_999])
def test_a_bad_length_is_found_in_any_span(dtype, at):
    lengths, values = torch.ones(300_000, dtype=dtype), torch.arange(300_000)
    picks = torch.tensor([at, 0], dtype=dtype)
    assert opspack.permute_1D_sparse_data(picks, lengths, values)[1].tolist() == [at, 0]
    with pytest.raises(ValueError, match=rf"lengths\[{at}\] = 1 takes the sum"):
        opspack.permute_1D_sparse_data(picks, lengths, values[:at])
    lengths[at] = -1
    with pytest.raises(ValueError, match=rf"lengths\[{at}\] = -1 is negative"):
        opspack.permute_1D_sparse_data(picks, lengths, values)
    with pytest.raises(ValueError, match=rf"lengths.flatten\(\)\[{at}\] = -1 is negative"):
        opspack.permute_2D_sparse_data(picks[1:], lengths.view(3, -1), values)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("rows", [3, 1024, 1025, 40_000])
def test_accumulated_gradients(rows, pooling):
    """Runs of one row are longer than a task of the merge, or more than the update lists at a time."""
    module = plain.build([(rows, 20), (30_000, 136)], pooling=pooling)
    tables = plain.tables_of(module)
    for batch in 2000, 10, 1500:
        indices, offsets = plain.draw([rows, 30_000], batch, 24)
        indices[::50] = -1
        weights, grad = torch.rand(len(indices)) if batch == 10 else None, torch.randn(batch, 156)
        output, expected = (
            module(indices, offsets, weights),
            plain.lookup(tables, indices, offsets, weights, None, pooling),
        )
        plain.assert_close(output, expected, 24)
        output.backward(grad)
        expected.backward(grad.double())
    opspack.optim.SGD(module.parameters(), lr=1).step()
    for found, table in zip(plain.tables_of(module), tables, strict=True):
        plain.assert_close(found.float(), table - table.grad, 50_000 // len(table) + 24)
