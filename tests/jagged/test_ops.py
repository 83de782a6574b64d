"""Every op against the plain loop, forward and backward, on each backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jagged.cases import OPS, Batch, check, compare, each_op, is_float, moved

batches = st.builds(
    Batch,
    lengths=st.lists(st.integers(0, 6) | st.integers(0, 300), max_size=7).map(tuple),
    max_length=st.sampled_from([0, 1, 5, 70, 300]),
    width=st.sampled_from([4, 20, 136]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    before=st.sampled_from([0, 3, 300]),
    after=st.sampled_from([0, 2, 300]),
)


@each_op
@settings(max_examples=8)
@given(batch=batches)
def test_any_batch(backend, name, batch):
    check(name, batch, backend)


@each_op
@pytest.mark.parametrize(
    "batch",
    [Batch(()), Batch((), after=3), Batch((0, 0, 0)), Batch(max_length=0), Batch(width=0)],
    ids=["no segments", "only spare rows", "empty segments", "no length", "no columns"],
)
def test_empty(backend, name, batch):
    check(name, batch, backend)


@each_op
def test_one_huge_segment_among_empty_ones(backend, name):
    check(name, Batch((0, 0, 2, 0, 7000, 0, 2100, 0), max_length=4500), backend)


@each_op
def test_many_short_segments(backend, name):
    size = 60 if name.endswith("bmm") else 700
    check(name, Batch(tuple(torch.randint(4, (size,)).tolist()), max_length=2), backend)


@each_op
@pytest.mark.parametrize("width", [1, 6, 1028, 4100])
def test_widths(device, guarded, name, width):
    check(name, Batch((3, 0, 300, 1), max_length=280, width=width), device)


@pytest.mark.parametrize(
    ("name", "dtype", "width"),
    [
        ("mul", torch.float16, 24),
        ("vector_product", torch.float16, 24),
        ("jagged_bmm", torch.float16, 24),
        ("index_select", torch.float32, 33),
        ("softmax", torch.float32, 33),
    ],
    ids=str,
)
def test_other_pack_sizes(backend, name, dtype, width):
    check(name, Batch((3, 0, 300, 1), max_length=280, width=width, dtype=dtype), backend)


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_dtypes(device, guarded, name, dtype):
    check(name, Batch((3, 0, 1300, 1, 40), max_length=1200, width=40, dtype=dtype), device)


def _every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def _at_an_odd_address(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def _transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@each_op
@pytest.mark.parametrize("layout", [_every_other, _at_an_odd_address, _transposed])
def test_strided_arguments(device, name, layout):
    op = OPS[name]
    arguments = moved(op.arguments(Batch()), device)
    for at, argument in enumerate(arguments):
        if torch.is_tensor(argument):
            strided = layout(argument.detach()).requires_grad_(is_float(argument))
            compare(op.function, op.plain, [*arguments[:at], strided, *arguments[at + 1 :]], op.copies)


@each_op
def test_broadcast_gradient(device, name):
    def total(function):
        def run(*arguments):
            result = function(*arguments)
            return (result[0] if isinstance(result, tuple) else result).sum()

        return run

    op = OPS[name]
    compare(total(op.function), total(op.plain), moved(op.arguments(Batch(dtype=torch.float64)), device))


@each_op
def test_second_gradients(device, name):
    op = OPS[name]
    arguments = moved(op.arguments(Batch((2, 0, 3), max_length=2, width=1, dtype=torch.float64)), device)
    assert torch.autograd.gradgradcheck(op.function, arguments, fast_mode=True, nondet_tol=1e-12)
