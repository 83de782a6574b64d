"""Bad data and bad arguments. The `guarded` fixture under `backend` catches a write out of bounds."""

import contextlib
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opspack
from opspack import jagged
from opspack.runtime import dispatch, faults
from tests.guards import assert_written
from tests.jagged.cases import OPS, Batch, check, is_float, moved, tensors

BY_LENGTHS = ["index_select", "slice", "masked_select"]
by_offsets = pytest.mark.parametrize("name", [name for name in OPS if name not in BY_LENGTHS])


@contextlib.contextmanager
def reported(error, text):
    """On a GPU the error comes late."""
    with pytest.raises(error, match=re.escape(text)):
        yield
        opspack.check()


def with_ints(name, batch, entries, device):
    """The op's arguments, with `entries` for its first tensor of offsets or lengths."""
    arguments = moved(OPS[name].arguments(batch), device)
    at = next(at for at, argument in enumerate(arguments) if not is_float(argument))
    arguments[at] = torch.tensor(entries, dtype=torch.int64, device=device)
    return arguments


@by_offsets
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 2, 5], "offsets[2] = 2 is less than the entry before it"),
        ([-1, 2, 4, 5], "offsets[0] = -1 is negative"),
        ([0, 2, 4, 8], "offsets[3] = 8 is more than"),
        ([0, 2, 4, 2**40], f"offsets[3] = {2**40} is more than"),
        ([], "offsets has no entries"),
    ],
    ids=["decreasing", "negative", "past the end", "huge", "none"],
)
def test_bad_offsets(backend, name, offsets, message):
    with reported(ValueError, message):
        OPS[name].function(*with_ints(name, Batch((2, 2, 1)), offsets, backend))
    check(name, Batch(), backend)


@pytest.mark.parametrize("name", OPS)
@settings(max_examples=4)
@given(entries=st.lists(st.integers(-50, 1000) | st.integers(-(2**63), 2**63 - 1), min_size=4, max_size=4))
def test_wild_entries_touch_nothing_out_of_bounds(backend, name, entries):
    entries = [*entries[:2], -1, *entries[2:]][: 4 if name in BY_LENGTHS else 5]
    arguments = with_ints(name, Batch((600, 0, 300, 2), max_length=1100), entries, backend)
    with pytest.raises((ValueError, IndexError), match=r"(offsets|lengths|start)\[\d\] = |is too small"):
        tensors(OPS[name].function(*arguments))
        opspack.check()
    with contextlib.suppress(ValueError):  # A later kernel of the same call may have reported too.
        opspack.check()


@pytest.mark.parametrize("name", ["sum", "max", "softmax", "vector_product", "dense_bmm", "jagged_bmm"])
def test_overlapping_segments_leave_nothing_unwritten(backend, monkeypatch, name):
    if dispatch.NATIVE.get(backend) != "cuda":
        pytest.skip("only CUDA kernels return a result from bad offsets")
    batch = Batch((1400,) * 5, max_length=7000, width=32)
    arguments = with_ints(name, batch, [0, 300, 7000, 1, 4500, 7000], backend)
    with monkeypatch.context() as patch:
        for poll in "poll_thread", "poll_gpus":
            patch.setattr(faults, poll, lambda: None)
        result = OPS[name].function(*arguments)
        grads = torch.autograd.grad(result, [*filter(is_float, arguments)], torch.ones_like(result))
    with reported(ValueError, "offsets[3] = 1 is less than"):
        faults.poll_thread()
    for tensor in result, *grads:
        assert_written(tensor)


def test_a_bad_level_is_named(backend):
    values, inner = torch.ones(5, 4, device=backend), torch.tensor([0, 2, 5], device=backend)
    with reported(ValueError, "offsets[0][1] = 3 is more than the number of segments in offsets[1]"):
        jagged.jagged_to_padded_dense(values, [inner.new_tensor([0, 3]), inner], [3, 3])
    with reported(ValueError, "offsets[1][2] = 1 is less than"):
        jagged.dense_to_jagged(values.view(1, 1, 5, 4), [inner[:2], inner.new_tensor([0, 2, 1])], 5)


def test_small_size_hints(backend):
    values, lengths = torch.ones(400, 4, device=backend), torch.tensor([200, 200], device=backend)
    offsets = lengths.new_tensor([0, 200, 400])
    with reported(ValueError, "offsets[2] = 400 is more than total_L"):
        jagged.dense_to_jagged(values.view(2, 200, 4), offsets, 2)
    with reported(ValueError, "num_dense_output_rows is too small: 400 rows are selected"):
        jagged.jagged_index_select(values, lengths, lengths * 0, 2)
    with reported(ValueError, "total_L is too small: 18 rows are selected"):
        jagged.jagged_slice(values, lengths, lengths * 0, 9, 2)
    with reported(ValueError, "total_L is too small: 400 rows are selected"):
        jagged.masked_select_jagged_1d(values, lengths, values[:, 0] > 0, total_L=2)
    with reported(ValueError, "a_offsets[2] = 400 is more than a_total"):
        jagged.jagged_split(values, offsets, offsets * 0, 2)


@pytest.mark.parametrize("name", BY_LENGTHS)
@pytest.mark.parametrize(
    ("last", "message"), [(-1, "lengths[2] = -1 is negative"), (4, "lengths[2] = 4 takes the sum")]
)
def test_bad_lengths(backend, name, last, message):
    arguments = with_ints(name, Batch((2, 2, 0)), [2, 2, last], backend)
    arguments[-1] = 40
    with reported(ValueError, message):
        OPS[name].function(*arguments)


@pytest.mark.parametrize("bad", [3, -1, 2**32 + 1])
def test_bad_indices_and_starts(backend, bad):
    values, lengths = torch.ones(5, 4, device=backend), torch.tensor([2, 2, 1], device=backend)
    entries = lengths.new_tensor([0, bad, 1])
    with reported(IndexError, f"indices[1] = {bad} names no segment"):
        jagged.jagged_index_select(values, lengths, entries)
    with reported(ValueError, f"start[1] = {bad} is outside its segment"):
        jagged.jagged_slice(values, lengths, entries, 2)
    assert entries.tolist() == [0, bad, 1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_overflowing_lengths(backend, dtype):
    most = torch.iinfo(dtype).max
    lengths = torch.tensor([most - 1, 1, 7], dtype=dtype, device=backend)
    assert jagged.asynchronous_exclusive_cumsum(lengths).tolist() == [0, most - 1, most]
    with reported(OverflowError, "entry 2 of t_in, 7, makes the sum overflow"):
        jagged.asynchronous_complete_cumsum(lengths)


def test_bad_starts_of_a_range(backend):
    with reported(ValueError, "offsets[1] = 9 is more than range_size"):
        jagged.offsets_range(torch.tensor([0, 9], device=backend), 5)


X, OFFSETS, LENGTHS = torch.ones(5, 4), torch.tensor([0, 2, 5]), torch.tensor([2, 3])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (jagged.jagged_dense_bmm, (X, OFFSETS, torch.ones(2, 3, 6)), r"y has shape \[2, 3, 6\].*\[5, 4\]"),
        (jagged.jagged_dense_bmm, (X, OFFSETS, torch.ones(2, 4, 6).half()), "y has dtype torch.float16; convert it"),
        (jagged.jagged_jagged_bmm, (X, torch.ones(4, 4), OFFSETS), r"y_values has shape \[4, 4\].*\[5, 4\]"),
        (jagged.jagged_dense_elementwise_add, (X, OFFSETS, torch.ones(2, 3, 3)), r"shape \[2, 3, 3\].*\[5, 4\]"),
        (jagged.jagged_dense_elementwise_mul, (X, OFFSETS, torch.ones(2, 3, 3)), r"shape \[5, 4\].*\[2, 3, 3\]"),
        (jagged.dense_to_jagged, (torch.ones(3, 3, 4), OFFSETS), r"\[3, 3, 4\], but offsets has 2 segments"),
        (jagged.dense_to_jagged, (torch.ones(2, 3, 4), OFFSETS, -1), "total_L is -1"),
        (jagged.jagged_to_padded_dense, (X, OFFSETS.float(), 3), "offsets has dtype torch.float32; convert it"),
        (jagged.jagged_to_padded_dense, (X, [0, 2, 5], 3), "pass an int32 or int64 tensor"),
        (jagged.jagged_to_padded_dense, (X, [OFFSETS] * 6, [3] * 6), "offsets has 6 levels"),
        (jagged.jagged_to_padded_dense, (X, OFFSETS, [3, 3]), "give one for each"),
        (jagged.jagged_to_padded_dense, (X, OFFSETS, -3), "max_lengths is -3"),
        (jagged.jagged_to_padded_dense, (X, OFFSETS.to("meta"), 3), "offsets is on meta.*move it"),
        (jagged.jagged_to_padded_dense, (X.to(torch.uint8), OFFSETS, 3, 300), "padding_value is 300.*uint8"),
        (jagged.jagged_softmax, (X.long(), OFFSETS), "values has dtype torch.int64; convert it"),
        (jagged.jagged_softmax, (X, OFFSETS[None]), r"offsets has shape \[1, 3\]"),
        (jagged.jagged_reduce, (X, OFFSETS, "min"), "reduce is 'min'; use"),
        (jagged.batched_dense_vec_jagged_2d_mul, (torch.ones(3, 2), X, OFFSETS), r"v has shape \[3, 2\]"),
        (jagged.batched_dense_vec_jagged_2d_mul, (torch.ones(6, 2), X, OFFSETS), "v has 3 heads"),
        (jagged.jagged_slice, (X, LENGTHS, LENGTHS[:1], 2), "start has 1 entries"),
        (jagged.masked_select_jagged_1d, (X, LENGTHS, torch.ones(4).bool()), r"mask has shape \[4\].*\[5, 4\]"),
        (jagged.jagged_concat, (X, OFFSETS, X, OFFSETS[:2]), "a_offsets has 2 segments but b_offsets has 1"),
        (jagged.jagged_split, (X, OFFSETS, OFFSETS, 9), "a_total is 9, but values has only 5 rows"),
        (jagged.asynchronous_complete_cumsum, (X,), "t_in has dtype torch.float32"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(*arguments)
