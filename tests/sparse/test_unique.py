"""`jagged_unique_indices` with keys of each width, and at sizes that take several tasks."""

import re
from itertools import pairwise

import pytest
import torch

import opspack
from tests.sparse.cases import offsets_of

LEAST, MOST = -(2**63), 2**63 - 1


def expected(edges, offsets, ids):
    """Each stretch of ids on its own: those before the bags, of each run of features, and after the bags."""
    batch = (len(offsets) - 1) // (len(edges) - 1)
    bags = [0, 0, *(edges * batch).tolist(), len(offsets) - 1, len(offsets) - 1]
    places = [0, *offsets[bags[1:-1]].tolist(), len(ids)]
    lengths, unique, reverse = [], [], []
    for (first, end), (first_bag, end_bag) in zip(pairwise(places), pairwise(bags), strict=True):
        distinct = sorted(set(own := ids[first:end].tolist()))
        ranks = {id: rank for rank, id in enumerate(distinct, sum(map(len, unique)))}
        reverse += [ranks[id] for id in own]
        unique.append(distinct)
        lengths += [len(range(bag, len(distinct), end_bag - first_bag)) for bag in range(end_bag - first_bag)]
    lengths = offsets.new_tensor(lengths)
    new_offsets = (offsets_of(lengths) + len(unique[0])).to(offsets.dtype)
    return lengths, new_offsets, ids.new_tensor([id for own in unique for id in own]), ids.new_tensor(reverse)


def check(device, edges, offsets, ids):
    found = opspack.jagged_unique_indices(*(own.to(device) for own in (edges, edges, offsets, ids)))
    torch.testing.assert_close(found, expected(edges, offsets, ids), check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize(
    "tables",
    [
        [[0, 2**32 - 1]],  # The widest that int32 holds.
        [[0, 2**32]],
        [[5, 2**31 + 4], [], [-(2**31), -1], []],
        [[5, 2**31 + 4], [], [-(2**31), -1], [7]],
        [[LEAST], [MOST], [MOST, MOST - 2], [LEAST + 1, LEAST]],
        [[LEAST, 2**31 - 2]],  # The widest that int64 holds.
        [[LEAST, 2**31 - 1], []],
        [[MOST, LEAST, 0, -1], [], [LEAST, 3, MOST]],
        [[], []],
    ],
    ids=str,
)
def test_ranges_at_the_limits_of_the_keys(backend, tables):
    ids = torch.tensor([id for own in tables for id in own * 2], dtype=torch.int64)
    lengths = torch.tensor([[len(own)] * 2 for own in tables])
    check(backend, torch.arange(len(tables) + 1), offsets_of(lengths), ids)


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.int32, 900), (torch.int32, 2**31), (torch.int64, 2**40), (torch.int64, MOST)], ids=str
)
def test_many_ids_and_bags(backend, dtype, bound):
    """Tables of one and of several features, an empty one, and one with more bags than ids."""
    lengths = torch.randint(5, (6, 2300)) * torch.tensor([1, 2, 0, 3, 0, 0])[:, None]
    lengths[5, 77] = 3
    pool = torch.randint(-bound, bound, (20_000,), dtype=dtype)
    ids = pool[torch.randint(len(pool), (int(lengths.sum()),))]
    check(backend, torch.tensor([0, 2, 2, 3, 4, 4, 6]), offsets_of(lengths).to(dtype), ids)


def test_many_small_tables(backend):
    offsets = offsets_of(torch.randint(4, (150,)))
    check(backend, torch.arange(151).int(), offsets, torch.randint(3, (2 * int(offsets[-1]),))[::2])


@pytest.mark.parametrize("batch", [0, 3])
def test_ids_and_features_outside_the_tables_stay_apart(backend, batch):
    offsets = offsets_of(torch.randint(5, (4, batch))) + 6
    check(backend, torch.tensor([1, 1, 2, 3, 3]), offsets, torch.randint(4, (int(offsets[-1]) + 5,)))


BAD = {
    "offsets[2] = 10 is less than": ([0, 1, 2, 3], [0, 9000, 10, 9000]),
    "offsets[0] = -5 is negative": ([0, 1, 2, 3], [-5, 10, 20, 9000]),
    "hash_size_offsets[2] = 0 is less than": ([0, 3, 0, 3], [0, 10, 8000, 9000]),
    "hash_size_offsets[3] = 9 is more than the number of features": ([0, 1, 2, 9], [0, 10, 8000, 9000]),
}


def call_with(message, device):
    edges, offsets = (torch.tensor(own, device=device) for own in BAD[message])
    opspack.jagged_unique_indices(edges, edges, offsets, torch.randint(LEAST, MOST, (9000,), device=device))


@pytest.mark.parametrize("message", BAD)
def test_bad_offsets_are_raised_by_the_call(backend, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call_with(message, backend)


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
@pytest.mark.parametrize("message", BAD)
def test_the_kernels_survive_bad_offsets(backend, monkeypatch, message):
    """A GPU's error may have to wait, as it does during a backward."""
    with monkeypatch.context() as patch:
        patch.setattr(opspack.runtime.faults, "poll_thread", lambda: None)
        call_with(message, backend)
    with pytest.raises(ValueError, match=re.escape(message)):
        opspack.runtime.faults.poll_thread()
