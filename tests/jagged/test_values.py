"""Ties, infinities, repeats, precision, and sizes at which an index or a buffer could overflow."""

import pytest
import torch

from opspack import jagged
from tests.jagged import plain
from tests.jagged.cases import Batch, assert_matches, check, compare, moved


def test_ties_share_the_gradient_of_a_maximum(backend):
    batch = Batch((4, 0, 700))
    compare(jagged.jagged_reduce, plain.reduce, moved([batch.values().round(), batch.offsets(), "max"], backend), True)


def test_infinities_and_nan_stay_in_their_column(backend):
    batch = Batch((700, 3, 2))
    values, offsets = 1000 * batch.values(), batch.offsets()
    values[:650, 0] = values[700:703, 1] = -torch.inf
    values[5, 2] = values[704, 3] = torch.nan
    values[9, 4] = torch.inf
    arguments = moved([values, offsets], backend)
    assert_matches(jagged.jagged_softmax(*arguments), plain.softmax(values.double(), offsets), torch.float32)
    for how in ("sum", "max"):
        expected = plain.reduce(values.double(), offsets, how)
        assert_matches(jagged.jagged_reduce(*arguments, how), expected, torch.float32)


def test_softmax_tail_is_zero(backend):
    out = jagged.jagged_softmax(torch.ones(5, 4, device=backend), torch.tensor([0, 5], device=backend), 2)
    assert out[:, 0].tolist() == [0.5, 0.5, 0, 0, 0]


@pytest.mark.parametrize("trailing", [(), (2, 4)], ids=str)
def test_reductions_take_any_trailing_shape(device, trailing):
    arguments = moved([torch.randn(16, *trailing), Batch().offsets()], device)
    compare(jagged.jagged_softmax, plain.softmax, arguments)
    compare(jagged.jagged_reduce, plain.reduce, [*arguments, "mean"])


def test_half_precision_sums_are_kept_in_float(device):
    ones, offsets = torch.ones(4096, 8, dtype=torch.bfloat16, device=device), torch.tensor([0, 4096], device=device)
    assert jagged.jagged_reduce(ones, offsets).eq(4096).all()
    assert jagged.jagged_jagged_bmm(ones, ones, offsets).eq(4096).all()


@pytest.mark.parametrize("deterministic", [False, True])
def test_repeated_selections_sum_their_gradients(backend, deterministic):
    indices = torch.tensor([2] * 40 + [0, 1, 1, 5, 0])
    torch.use_deterministic_algorithms(deterministic)
    try:
        compare(jagged.jagged_index_select, plain.index_select, moved([*Batch().packed(), indices], backend), True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_selecting_nothing(backend):
    arguments = moved([*Batch().packed(), torch.empty(0, dtype=torch.int64)], backend)
    compare(jagged.jagged_index_select, plain.index_select, arguments, True)


def test_a_generous_size_hint_gives_rows_of_zeros(backend):
    values, lengths = torch.arange(1.0, 4, device=backend), torch.tensor([1, 2], device=backend)
    assert jagged.jagged_index_select(values, lengths, lengths[:1], 4)[0].tolist() == [2, 3, 0, 0]
    assert jagged.jagged_slice(values, lengths, lengths * 0, 1, 3)[0].tolist() == [1, 2, 0]
    assert jagged.masked_select_jagged_1d(values, lengths, values > 2, total_L=2)[0].tolist() == [3, 0]


def test_masked_select_of_ids_over_many_blocks(backend):
    lengths = torch.randint(9, (5000,), dtype=torch.int32)
    ids = torch.randint(2**62, (int(lengths.sum()),))
    arguments = (ids, lengths, ids % 3 == 0)
    found = jagged.masked_select_jagged_1d(*moved(arguments, backend))
    torch.testing.assert_close(found, plain.masked_select(*arguments), check_device=False)


@pytest.mark.parametrize("size", [6144, 8000, 18_432, 40_000, 1_000_000])
def test_large_batches(device, size):
    lengths = torch.randint(4, (size,), device=device)
    offsets, held = jagged.asynchronous_complete_cumsum(lengths), torch.arange(3, device=device) < lengths[:, None]
    dense = torch.randint(-9, 9, (size, 3, 16), dtype=torch.float16, device=device)  # So that sums are exact.
    values, padded = dense[held], dense * held[..., None]
    assert torch.equal(jagged.dense_to_jagged(dense, offsets), values)
    assert torch.equal(jagged.jagged_to_padded_dense(values, offsets, 3), padded)
    assert torch.equal(jagged.jagged_dense_elementwise_add_jagged_output(values, offsets, dense), 2 * values)
    assert torch.equal(jagged.jagged_reduce(values, offsets), padded.sum(1))
    order = torch.randperm(size, device=device)
    assert torch.equal(jagged.jagged_index_select(values, lengths, order)[0], dense[order][held[order]])
    products = (padded[..., :1] * padded).sum(1, keepdim=True)
    assert torch.equal(jagged.jagged_jagged_bmm(values[:, :1], values, offsets), products)


@pytest.mark.parametrize("name", ["sum", "max", "softmax"])
def test_a_segment_that_needs_several_rounds_of_merging(backend, name):
    check(name, Batch((5, 20_000, 0, 4500, 300, 300), max_length=20_000, width=136), backend)


@pytest.mark.gpu
def test_long_segments_give_the_same_bits_each_time():
    values, offsets = torch.randn(2_000_000, 64, device="cuda"), torch.tensor([0, 9, 1_500_000, 2_000_000]).cuda()
    first = jagged.jagged_reduce(values, offsets)
    assert_matches(first, plain.reduce(values.double(), offsets, "sum").cpu(), torch.float32)
    assert all(torch.equal(jagged.jagged_reduce(values, offsets), first) for _ in range(50))


@pytest.mark.gpu
def test_forward_past_2_to_the_31():
    rows, offsets = 2**25 + 8, torch.tensor([0, 2**25, 2**25 + 8], dtype=torch.int32, device="cuda")
    values, lengths = torch.randn(rows, 64, dtype=torch.float16, device="cuda"), offsets.diff()
    tail, half = values[-8:].double().cpu(), torch.float16
    assert torch.equal(jagged.jagged_to_padded_dense(values, offsets, 8)[1], values[-8:])
    padded = jagged.jagged_to_padded_dense(values[:16], offsets.new_tensor([0, 8, 16]), 2**25)
    assert torch.equal(padded[1, :8], values[8:16]) and not padded[1, -4096:].any()
    assert torch.equal(jagged.dense_to_jagged(padded, offsets.new_tensor([0, 8, 16])), values[:16])
    del padded
    assert torch.equal(jagged.jagged_index_select(values, lengths, offsets.new_tensor([1, 0]))[0][8:], values[:-8])
    assert_matches(jagged.jagged_reduce(values, offsets)[1], tail.sum(0), half)
    assert_matches(jagged.jagged_softmax(values, offsets)[-8:], tail.softmax(0), half)
    assert_matches(jagged.jagged_jagged_bmm(values, values, offsets)[1], tail.T @ tail, half)
    y = values[:128].view(2, 64, 64)
    assert_matches(jagged.jagged_dense_bmm(values, offsets, y)[-8:], tail @ y[1].double().cpu(), half)


@pytest.mark.gpu
def test_float32_products_follow_the_matmul_precision():
    x, y = torch.randn(256, 64, device="cuda"), torch.randn(1, 64, 64, device="cuda")

    def error(precision):
        torch.set_float32_matmul_precision(precision)
        found = jagged.jagged_dense_bmm(x, torch.tensor([0, 256], device="cuda"), y)
        return (found - x.double() @ y[0].double()).abs().max()

    assert 1e-1 > error("high") > 1e-3
    assert error("highest") < 1e-4


def test_habits_of_attention_code(device):
    values, offsets = torch.ones(3, device=device).half(), torch.tensor([0, 1, 3], device=device)
    padded = jagged.jagged_to_padded_dense(values, offsets, offsets.diff().max(), -1e9)
    assert padded.tolist() == [[1, -torch.inf], [1, 1]]
    assert torch.equal(jagged.dense_to_jagged(padded, offsets, offsets[-1]), values)
    joined = jagged.jagged_concat(values, offsets, 2 * values.float(), offsets)
    assert joined.dtype == torch.float32 and joined.tolist() == [1, 2, 1, 1, 2, 2]


def test_forward_mode_is_refused():
    values = torch.ones(3, 2)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda v: jagged.jagged_reduce(v, torch.tensor([0, 1, 3])), (values,), (values,))
