"""The keyed-jagged ops beside FBGEMM's, on the batches of two standard workloads. Choose among them with -k."""

import functools
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import WORKLOADS
from opspack import sparse

WORLD = 8


@functools.lru_cache(1)
def batch_of(case, device):
    torch.manual_seed(0)
    workload = WORKLOADS[case].on(device)
    drawn, keys = workload.draw(device), len(workload.shapes)
    rows, dims = [shape.rows for shape in workload.shapes], [shape.dim for shape in workload.shapes]
    return SimpleNamespace(
        ids=drawn.indices,
        offsets=drawn.offsets,
        lengths=drawn.offsets.diff().int(),
        weights=torch.rand(len(drawn.indices), device=device),
        pooled=torch.randn(workload.batch, sum(dims), device=device),
        by_key=torch.randperm(keys, device=device).int(),
        by_bag=torch.randperm(keys * workload.batch, device=device).int(),
        samples=torch.randint(workload.batch, (workload.batch,), device=device),
        tensor=functools.partial(torch.tensor, device=device),
        size=workload.batch,
        keys=keys,
        rows=rows,
        dims=dims,
    )


def bucketize(b, sequence):
    block_sizes = b.tensor([-(-rows // WORLD) for rows in b.rows])
    return b.lengths, b.ids, False, sequence, block_sizes, WORLD


def expand(b):
    new_offsets = torch.nn.functional.pad(b.lengths[b.by_bag].cumsum(0), (1, 0))
    return b.by_bag, b.offsets.int(), new_offsets.int(), len(b.ids)


def select_samples(b):
    total = int(b.lengths.view(b.keys, -1)[:, b.samples].sum())
    return b.ids, b.lengths, b.offsets, b.samples, b.size, None, total


def regroup(b):
    keys, half = [f"f{key}" for key in range(b.keys)], b.keys // 2
    pooled = [part.contiguous() for part in b.pooled.tensor_split([sum(b.dims[:half])], 1)]
    return pooled, [keys[:half], keys[half:]], [b.dims[:half], b.dims[half:]], [keys[::2], keys[1::2]]


def unique(b):
    return b.tensor([*accumulate([0, *b.rows])]), b.tensor([*range(b.keys + 1)]), b.offsets, b.ids


# By the op's name, and after a space the variant.
ARGUMENTS = {
    "permute_2D_sparse_data": lambda b: (b.by_key, b.lengths.view(b.keys, -1), b.ids, None, len(b.ids)),
    "permute_2D_sparse_data weighted": lambda b: (b.by_key, b.lengths.view(b.keys, -1), b.ids, b.weights, len(b.ids)),
    "permute_1D_sparse_data": lambda b: (b.by_bag, b.lengths, b.ids, None, len(b.ids)),
    "block_bucketize_sparse_features": lambda b: bucketize(b, False),
    "block_bucketize_sparse_features sequence": lambda b: bucketize(b, True),
    "permute_pooled_embs": lambda b: (b.pooled, [*accumulate([0, *b.dims])], b.by_key.tolist()),
    "regroup_keyed_tensor": regroup,
    "invert_permute": lambda b: (b.by_bag,),
    "expand_into_jagged_permute": expand,
    "keyed_jagged_index_select_dim1": select_samples,
    "segment_sum_csr": lambda b: (b.size, b.tensor([*range(b.keys + 1)]).int(), b.lengths),
    "batch_index_select_dim0": lambda b: (
        *(b.pooled.flatten(), b.samples.repeat(b.keys)),
        *([b.size] * b.keys, [b.size] * b.keys, b.dims, True),
    ),
    "group_index_select_dim0": lambda b: ([p.contiguous() for p in b.pooled.split(b.dims, 1)], [b.samples] * b.keys),
    "jagged_unique_indices": unique,
    "bounds_check_indices": lambda b: (b.tensor(b.rows), b.ids, b.offsets, 1, b.tensor([0])),
}


def peer_arguments(name, b, arguments):
    if name != "permute_pooled_embs":
        return arguments
    pooled, offsets, permute = arguments
    new_offsets = [*accumulate([0, *(b.dims[pick] for pick in permute)])]
    return pooled, *map(b.tensor, (offsets, permute, new_offsets, b.by_key.argsort().tolist()))


def assert_same_work(variant, found, expected):
    found, expected = ([leaf for leaf in tree_leaves(tree) if leaf is not None] for tree in (found, expected))
    if variant == "block_bucketize_sparse_features":  # On CUDA, FBGEMM shuffles the ids within a pooled bag.
        found[1], expected[1] = found[1].sort().values, expected[1].sort().values
    torch.testing.assert_close(found, expected, check_dtype=False)


@pytest.mark.parametrize("contender", ["opspack", "fbgemm"])
@pytest.mark.parametrize("variant", ARGUMENTS)
@pytest.mark.parametrize("case", ["criteo", "mixed"])
def test_sparse(request, measure, device, case, variant, contender):
    name, batch = variant.split()[0], batch_of(case, device)
    op, arguments = getattr(sparse, name), ARGUMENTS[variant](batch)
    results = op(*arguments)
    floor = sum(leaf.nbytes for leaf in tree_leaves([arguments, results]) if torch.is_tensor(leaf))
    if contender == "fbgemm":
        request.getfixturevalue("fbgemm")
        op, arguments = getattr(torch.ops.fbgemm, name, None), peer_arguments(name, batch, arguments)
        try:
            found = op(*arguments) if op else pytest.skip("this build of FBGEMM lacks the op")
        except NotImplementedError:
            pytest.skip(f"FBGEMM has no kernel for {device}")
        assert_same_work(variant, found, results)
    measure(f"keyed-jagged ops, {case}", variant, contender, lambda: op(*arguments), floor)
