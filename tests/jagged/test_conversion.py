"""Padding with several levels and any dtype, the prefix sums, and the nested views."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opspack import jagged
from tests.jagged import plain
from tests.jagged.cases import Batch, compare, moved

INTEGERS = [torch.int32, torch.int64]


def nesting(levels, device):
    """Offsets of alternating dtypes, and the number of rows."""
    offsets, count = [], 3
    for level in range(levels):
        offsets.append(plain.offsets_of(torch.randint(5, (count,)), level % 2).to(device, INTEGERS[level % 2]))
        count = int(offsets[-1][-1]) + 1
    return offsets, count


@pytest.mark.parametrize("levels", [2, 5])
@settings(max_examples=5)
@given(lengths=st.lists(st.integers(1, 4), min_size=5, max_size=5))
def test_levels(backend, levels, lengths):
    (offsets, rows), lengths = nesting(levels, backend), lengths[:levels]
    values, dense = moved([torch.randn(rows, 2, 2), torch.randn(3, *lengths, 2, 2)], backend)
    compare(jagged.jagged_to_padded_dense, plain.pad, [values, offsets, lengths, 7], exact=True)
    compare(jagged.dense_to_jagged, plain.unpad, [dense, offsets, rows], exact=True)


def test_arithmetic_with_levels(device):
    def ours(x, offsets, y):
        return jagged.jagged_dense_elementwise_add(x, offsets, y), jagged.jagged_dense_elementwise_mul(x, offsets, y)

    def expected(x, offsets, y):
        return plain.pad(x, offsets, [3, 2]) + y, x * plain.unpad(y, offsets, len(x))

    offsets, rows = nesting(2, device)
    compare(ours, expected, moved([torch.randn(rows, 4), offsets, torch.randn(3, 3, 2, 4)], device))


@pytest.mark.parametrize("trailing", [(), (3,), (2, 8)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "padding"),
    [
        (torch.bool, True),
        (torch.uint8, 200),
        (torch.int16, -3),
        (torch.int64, 2**53 + 1),
        (torch.bfloat16, -torch.inf),
        (torch.float64, 0.1),
        (torch.complex64, 2.0),
    ],
    ids=str,
)
def test_any_dtype_and_trailing_shape(backend, dtype, padding, trailing):
    offsets, values = Batch().offsets(), torch.randint(3, (16, *trailing)).to(dtype)
    padded = jagged.jagged_to_padded_dense(values.to(backend), offsets.to(backend), 8, padding)
    assert padded.dtype == dtype and torch.equal(padded.cpu(), plain.pad(values, [offsets], [8], padding))
    assert torch.equal(jagged.dense_to_jagged(padded, offsets.to(backend)).cpu(), values)


def test_1d_and_2d_forms(device):
    offsets, ids = torch.tensor([0, 1, 4], device=device), torch.tensor([5, 6, 7, 8], device=device)
    assert jagged.jagged_1d_to_dense(ids, offsets, 2, 2**53 + 1).tolist() == [[5, 2**53 + 1], [6, 7]]
    assert jagged.jagged_2d_to_dense(ids[:, None], offsets, 2).tolist() == [[[5], [0]], [[6], [7]]]


def test_round_trip_gradient(device):
    values, offsets = moved([Batch().values(), Batch().offsets()], device)
    grad = torch.randn_like(values)
    jagged.dense_to_jagged(jagged.jagged_to_padded_dense(values, [offsets], [7]), [offsets]).backward(grad)
    assert torch.equal(values.grad, grad)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_integer_arithmetic_is_exact(backend, dtype):
    offsets = Batch().offsets()
    x, y = (torch.randint(-(2**62), 2**62, shape).to(dtype) for shape in [(16, 4), (6, 5, 4)])
    arguments = moved([x, offsets, y], backend)
    assert torch.equal(jagged.jagged_dense_elementwise_add(*arguments).cpu(), plain.add(x, offsets, y))
    assert torch.equal(jagged.jagged_dense_elementwise_mul(*arguments).cpu(), plain.mul(x, offsets, y))


def test_mixed_dtypes_are_promoted(device):
    x, offsets, y = Batch().values().half(), Batch().offsets(), Batch().dense()
    found = jagged.jagged_dense_elementwise_add_jagged_output(*moved([x, offsets, y], device))
    torch.testing.assert_close(found.cpu(), plain.add_jagged(x, offsets, y))


def test_padding_never_leaks(backend):
    """NaN in the padding of a dense operand, or in a cut row, reaches neither results nor gradients."""
    batch = Batch()
    offsets, x = batch.offsets(), batch.values()
    y = plain.pad(batch.values(), [offsets], [5], torch.nan)
    x[plain.unpad(torch.ones(6, 5), [offsets], batch.rows) == 0] = torch.nan
    x, offsets, y = moved([x, offsets, y], backend)
    product = jagged.jagged_dense_elementwise_mul(x, offsets, y)
    assert all(tensor.isfinite().all() for tensor in (product, *torch.autograd.grad(product.sum(), (x, y))))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("size", [0, 1, 1024, 4097, 20_000])
def test_cumsums(backend, dtype, size):
    lengths = torch.randint(-5, 100, (2 * size,), dtype=dtype, device=backend)[::2]
    inclusive = lengths.cumsum(0, dtype=dtype)
    complete = torch.cat([lengths.new_zeros(1), inclusive])
    torch.testing.assert_close(jagged.asynchronous_inclusive_cumsum(lengths), inclusive)
    torch.testing.assert_close(jagged.asynchronous_exclusive_cumsum(lengths), complete[:-1])
    torch.testing.assert_close(jagged.asynchronous_complete_cumsum(lengths), complete)


@pytest.mark.parametrize("shape", [(3, 5000), (0, 4), (4, 0)], ids=str)
def test_cumsums_of_a_matrix(backend, shape):
    lengths = torch.randint(9, shape, device=backend)
    assert torch.equal(jagged.asynchronous_complete_cumsum(lengths), torch.nn.functional.pad(lengths.cumsum(1), (1, 0)))
    assert torch.equal(jagged.asynchronous_inclusive_cumsum(lengths), lengths.flatten().cumsum(0).view(shape))


def test_cumsum_on_many_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    lengths = torch.randint(9, (300_001,))
    assert torch.equal(jagged.asynchronous_inclusive_cumsum(lengths), lengths.cumsum(0))


@given(lengths=st.lists(st.integers(0, 4) | st.integers(0, 900), max_size=9), dtype=st.sampled_from(INTEGERS))
def test_offsets_range(backend, lengths, dtype):
    found = jagged.offsets_range(plain.offsets_of(lengths)[:-1].to(backend, dtype), sum(lengths))
    assert found.dtype == dtype and found.tolist() == [i for length in lengths for i in range(length)]


def test_nested_views_share_memory_and_gradients(device):
    values, offsets = moved([Batch().values(), Batch().offsets()], device)
    nested = jagged.jagged_to_nested(values, offsets, 7)
    assert [len(part) for part in nested.unbind()] == list(Batch().lengths)
    assert [part.data_ptr() for part in jagged.nested_to_jagged(nested)] == [values.data_ptr(), offsets.data_ptr()]
    jagged.nested_to_jagged(nested.sin())[0].sum().backward()
    torch.testing.assert_close(values.grad, values.cos())


@pytest.mark.parametrize("backend_name", [None, "aot_eager", "inductor"])
def test_a_nested_view_pads_to_its_longest_segment(device, backend_name):
    def padded(values, offsets):
        return jagged.jagged_to_nested(values, offsets).to_padded_tensor(0.0)

    function = torch.compile(padded, backend=backend_name, fullgraph=True) if backend_name else padded
    for batch in Batch((3, 0, 7, 2)), Batch((4, 4, 1, 3)):
        arguments = moved([batch.values(), batch.offsets()], device)
        compare(function, lambda values, offsets, b=batch: plain.pad(values, [offsets], [max(b.lengths)], 0), arguments)


@pytest.mark.gpu
def test_a_captured_nested_view_needs_no_bound():
    values, offsets = torch.ones(3, 2, device="cuda"), torch.tensor([0, 1, 3], device="cuda")
    jagged.jagged_to_nested(values, offsets, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = (jagged.jagged_to_nested(values, offsets) * 2).values()
    graph.replay()
    assert torch.equal(doubled, values * 2)


def test_nested_tensors_that_have_no_jagged_view():
    with pytest.raises(TypeError, match=r"layout=torch\.jagged"):
        jagged.nested_to_jagged(torch.ones(3))
    gaps = torch.nested.nested_tensor_from_jagged(torch.ones(5, 2), torch.tensor([0, 2, 5]), torch.tensor([1, 2]))
    with pytest.raises(ValueError, match="has gaps"):
        jagged.nested_to_jagged(gaps)
    with pytest.raises(ValueError, match="ragged in dimension 2"):
        jagged.nested_to_jagged(jagged.jagged_to_nested(torch.ones(5, 2, 3), torch.tensor([0, 2, 5])).transpose(1, 2))
