"""Arguments for each keyed-jagged op, and the comparison of an op with its plain computation."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from opspack import sparse
from tests.sparse import plain


def offsets_of(lengths):
    return F.pad(lengths.flatten().cumsum(0), (1, 0))


def jagged_ids(keys, batch, longest=5, rows=100):
    """Lengths `[keys, batch]`, ids and weights."""
    lengths = torch.randint(longest + 1, (keys, batch), dtype=torch.int32)
    return lengths, torch.randint(rows, (int(lengths.sum()),)), torch.randn(int(lengths.sum()))


def arguments(keys=4, batch=7):
    """For each op, by name, positional arguments with every size hint given."""
    lengths, ids, weights = jagged_ids(keys, batch)
    flat, offsets = lengths.flatten(), offsets_of(lengths)
    by_key, by_bag = torch.randint(keys, (keys + 2,), dtype=torch.int32), torch.randint(len(flat), (len(flat) + 3,))
    samples = torch.randint(batch, (batch + 2,))
    of_keys, of_bags, of_samples = (int(part.sum()) for part in (lengths[by_key], flat[by_bag], lengths[:, samples]))
    pooled = [torch.randn(batch, 12), torch.randn(batch, 10)]
    tables = torch.tensor([0, *range(2, keys + 1)])
    return {
        "permute_1D_sparse_data": (by_bag, flat, ids, weights, of_bags),
        "permute_2D_sparse_data": (by_key, lengths, ids, weights, of_keys),
        "permute_2D_sparse_data_input1D": (by_key, flat, ids, batch, weights, of_keys),
        "keyed_jagged_index_select_dim1": (weights * 2, flat, offsets, samples, batch, weights, of_samples),
        "invert_permute": (torch.randperm(keys * batch),),
        "expand_into_jagged_permute": (by_bag, offsets, offsets_of(flat[by_bag]), of_bags),
        "segment_sum_csr": (1, offsets, weights),
        "block_bucketize_sparse_features": (flat, ids, True, True, torch.randint(20, 40, (keys,)), 3, weights),
        "regroup_keyed_tensor": (pooled, [["a", "b"], ["c", "d"]], [[4, 8], [6, 4]], [["d", "a"], ["a", "c", "a"]]),
        "permute_pooled_embs": (pooled[0], [0, 4, 6, 12], [2, 0, 1]),
        "group_index_select_dim0": (pooled, [samples, samples[:3].int()]),
        "batch_index_select_dim0": (torch.randn(38), torch.randint(3, (2 * batch,)), [batch] * 2, [5, 3], [4, 6], True),
        "jagged_unique_indices": (torch.arange(keys + 1) * 100, F.pad(tables, (1, 0)), offsets, ids % 9),
    }


NAMES = list(arguments())


def on(device, arguments):
    """Leaves on `device`, with the strides they have. Those that can require a gradient."""
    return tree_map_only(torch.Tensor, lambda t: t.detach().to(device).requires_grad_(t.is_floating_point()), arguments)


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def compare(name, device, *args, function=None, **kwargs):
    """Compares the results and the gradients of the op `name`, or of `function`, with the plain computation."""
    own, plain_inputs = on(device, (args, kwargs)), on("cpu", (args, kwargs))
    actual = (function or getattr(sparse, name))(*own[0], **own[1])
    expected = getattr(plain, name)(*plain_inputs[0], **plain_inputs[1])
    exact = {} if name == "segment_sum_csr" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(actual, expected, check_device=False, **exact)
    if floats(expected):
        # Small integers add up exactly, in any order and dtype.
        grads = [torch.randint_like(result, -4, 5) for result in floats(expected)]
        actual_grads, expected_grads = (
            torch.autograd.grad(floats(out), floats(inputs), [g.to(where) for g in grads], materialize_grads=True)
            for out, inputs, where in ((actual, own, device), (expected, plain_inputs, "cpu"))
        )
        torch.testing.assert_close(actual_grads, expected_grads, check_device=False, rtol=0, atol=0)
