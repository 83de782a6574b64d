"""Lookups whose features differ in batch size."""

import re
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import opspack
from tests.tbe import plain

SHAPES, FEATURES = [(11, 8), (7, 4), (5, 8)], [0, 1, 0, 2]
SIZES = [[2, 3], [4, 0], [0, 0], [1, 6]]


def draw(sizes, device):
    lengths = [torch.randint(4, (sum(own),)) for own in sizes]
    ids = [torch.randint(SHAPES[table][0], (int(own.sum()),)) for table, own in zip(FEATURES, lengths, strict=True)]
    return torch.cat(ids).to(device), F.pad(torch.cat(lengths).cumsum(0), (1, 0)).to(device)


def expected(tables, indices, offsets, weights, sizes, pooling):
    """A feature at a time."""
    blocks = []
    for table, own, first in zip(FEATURES, sizes, accumulate(map(sum, sizes), initial=0), strict=False):
        pooled = plain.lookup([tables[table]], indices, offsets[first : first + sum(own) + 1], weights, None, pooling)
        blocks.append(pooled.split(own))
    return torch.cat([block.flatten() for rank in zip(*blocks, strict=True) for block in rank])


def check(module, run, sizes, pooling, device):
    indices, offsets = draw(sizes, device)
    tables, weights = plain.tables_of(module), torch.randn(len(indices), device=device, requires_grad=True)
    plain_weights = weights.detach().double().requires_grad_()
    module.zero_grad()
    output = run(indices, offsets, weights, batch_size_per_feature_per_rank=sizes)
    wanted = expected(tables, indices, offsets, plain_weights, sizes, pooling)
    plain.assert_close(output, wanted, 3)
    grad = torch.randn_like(output)
    output.backward(grad)
    wanted.backward(grad.double())
    assert isinstance(module.weight.grad, opspack.RowGradient)
    for actual, leaf in zip([*plain.dense_grads(module), weights.grad], [*tables, plain_weights], strict=True):
        plain.assert_close(actual, leaf.grad, 8)


@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[st.integers(0, 5)] * n), min_size=4, max_size=4)))
def test_equals_a_lookup_for_each_feature(backend, sizes):
    module = plain.build(SHAPES, backend, feature_table_map=FEATURES)
    check(module, module, sizes, "sum", backend)


def test_compiled_mean(device):
    module = plain.build(SHAPES, device, feature_table_map=FEATURES, pooling="mean")
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for sizes in SIZES, [[3, 2], [5, 2], [2, 2], [4, 7]]:
        check(module, compiled, sizes, "mean", device)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (SIZES[:3], {}, "give each of the 4 features a size for every rank"),
        ([[5], *SIZES[1:]], {}, "give each of the 4 features a size for every rank"),
        ([5, 4, 0, 7], {}, "pass nested lists"),
        ([[6, -1], *SIZES[1:]], {}, "has the size -1"),
        ([[2, 4], *SIZES[1:]], {}, "offsets has 17 entries, but batch_size_per_feature_per_rank adds up to 17"),
        (SIZES, {"pooling": "none"}, "needs pooling 'sum' or 'mean'"),
    ],
)
def test_bad_sizes(sizes, options, message):
    module = plain.build([(11, 8)] * 3, feature_table_map=FEATURES, **options)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        module(*draw(SIZES, "cpu"), batch_size_per_feature_per_rank=sizes)


def test_a_bad_offset_is_named_by_its_own_position():
    indices, offsets = draw(SIZES, "cpu")
    offsets[12] = -3
    with pytest.raises(ValueError, match=re.escape("offsets[12] = -3")):
        plain.build(SHAPES, feature_table_map=FEATURES)(indices, offsets, None, SIZES)
