"""The ops that join batches and pad segments, against Python lists."""

import math
import re

import pytest
import torch

import opspack
from tests.sparse.cases import offsets_of

fbgemm, t = torch.ops.fbgemm, torch.tensor


def join(lengths: torch.Tensor, ids: torch.Tensor, batches: torch.Tensor, samples: int, broadcast: bool, total: int):
    new_lengths = torch.ops.fbgemm.reorder_batched_ad_lengths(lengths, batches, samples, broadcast)
    offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
    new_offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(new_lengths)
    new_ids = torch.ops.fbgemm.reorder_batched_ad_indices(offsets, ids, new_offsets, batches, samples, broadcast, total)
    return new_lengths, new_ids


def pack(values: torch.Tensor, lengths: torch.Tensor, longest: int):
    return torch.ops.fbgemm.pack_segments(values, lengths, longest)


MODES = {
    "eager": lambda function: function,
    "scripted": torch.jit.script,
    "compiled": lambda function: torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"),
}
each_mode = pytest.mark.parametrize("wrap", MODES.values(), ids=MODES)


def draw(sizes, keys, broadcast):
    """The lengths of the concatenated batches, then the joined ones and the place that each joined id had."""
    lengths = torch.randint(4, (keys * (len(sizes) if broadcast else sum(sizes)),), dtype=torch.int32)
    bags, by_key = iter(torch.arange(int(lengths.sum())).split(lengths.tolist())), [[] for _ in range(keys)]
    for size in sizes:
        for own in by_key:
            own += [next(bags)] * size if broadcast else [next(bags) for _ in range(size)]
    joined = [bag.tolist() for own in by_key for bag in own]
    return lengths, [len(bag) for bag in joined], [place for bag in joined for place in bag]


@each_mode
def test_two_small_batches(device, wrap):
    given = [t(own, device=device) for own in ([1, 2, 0, 2, 1, 1], [10, 20, 21, 11, 12, 22, 23], [0, 1, 3])]
    lengths, ids = wrap(join)(*given, 3, False, -1)
    assert (lengths.tolist(), ids.tolist()) == ([1, 0, 2, 2, 1, 1], [10, 11, 12, 20, 21, 22, 23])


@each_mode
@pytest.mark.parametrize("broadcast", [False, True])
def test_joining_and_its_gradient(device, wrap, broadcast):
    run = wrap(join)
    for sizes, keys in ([2, 0, 5, 1], 3), ([4, 3], 5), ([1], 1), ([0, 0], 2):
        lengths, new_lengths, places = draw(sizes, keys, broadcast)
        values = torch.randn(int(lengths.sum()), device=device, requires_grad=True)
        batches = offsets_of(t(sizes)).int().to(device)
        actual = run(lengths.to(device), values, batches, sum(sizes), broadcast, len(places))
        assert actual[0].dtype == torch.int32 and actual[0].tolist() == new_lengths
        assert torch.equal(actual[1], values[places])
        grad = torch.randint_like(actual[1], -4, 5)
        assert torch.equal(*(torch.autograd.grad(out, values, grad)[0] for out in (actual[1], values[places])))


def test_joining_lists_rows_and_padded_batches(backend):
    lengths, new_lengths, places = draw([2, 3], 2, False)
    lengths, batches, total = lengths.to(backend), t([0, 2, 5], device=backend), len(places)
    padded = fbgemm.reorder_batched_ad_lengths(lengths, batches, 5, False, 6)
    assert padded.tolist() == [*new_lengths[:5], 0, *new_lengths[5:], 0]
    offsets, parts = offsets_of(lengths), torch.arange(total, device=backend).tensor_split([int(lengths[:4].sum())])
    ids = fbgemm.cat_reorder_batched_ad_indices(offsets, parts, offsets_of(padded), batches, 5, False, total, False, 6)
    assert ids.tolist() == places
    rows, new_offsets = torch.randn(total, 3, device=backend), offsets_of(t(new_lengths, device=backend))
    assert torch.equal(fbgemm.reorder_batched_sequence_embeddings(offsets, rows, new_offsets, batches, 5), rows[places])


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (3, [0, 1, 2], "batch_offsets[2] = 2"),
        (3, [1, 1, 3], "batch_offsets[0] = 1"),
        (3, [0, 4, 3], "batch_offsets["),
        (0, [0, 1, 3, 3, 5, 6, 9], "cat_ad_offsets[6]"),
        (2, [0, 1, 2, 3, 5, 6, 7], "reordered_cat_ad_offsets[2] = 2"),
        (2, [0, 1, 1, 3, 5, 7], "is for 5 bags"),
    ],
)
def test_bad_offsets_are_named(backend, place, value, message):
    given = [[0, 1, 3, 3, 5, 6, 7], [*range(7)], [0, 1, 1, 3, 5, 6, 7], [0, 1, 3]]
    given[place] = value
    with pytest.raises(ValueError, match=re.escape(message)):
        fbgemm.reorder_batched_ad_indices(*(t(own, device=backend) for own in given), 3)
        opspack.check()


@each_mode
@pytest.mark.parametrize("shape", [(6,), (6, 2, 3)])
def test_pack_segments_and_its_gradient(device, wrap, shape):
    values = torch.randn(shape, device=device, requires_grad=True)
    packed = wrap(pack)(values, t([1, 0, 3, 2], device=device), 2)
    expected = torch.cat([values, torch.zeros_like(values[:1])])[t([[0, 6], [6, 6], [1, 2], [4, 5]])]
    assert torch.equal(packed, expected)
    grad = torch.randn_like(packed)
    assert torch.equal(*(torch.autograd.grad(out, values, grad)[0] for out in (packed, expected)))


def test_pack_segments_with_a_mask(device):
    values, lengths = t([1.0, 2, 3, 4], device=device), t([1, 3], device=device)
    packed, mask = fbgemm.pack_segments_v2(values, lengths, 2, True, True)
    assert (packed.tolist(), mask.tolist()) == ([[1, -math.inf], [2, 3]], [[True, False], [True, True]])
    with pytest.raises(ValueError, match="lengths"):
        fbgemm.pack_segments(values, lengths + 1, 2)
        opspack.check()
