"""What the keyed-jagged ops should give, a segment or an id at a time. The arguments are those of the ops."""

import bisect
from itertools import accumulate, pairwise

import torch


def _take(tensor, sizes, picks):
    if tensor is None:
        return None
    segments = tensor[: sum(sizes)].split(sizes) if sizes else []
    return torch.cat([tensor[:0], *(segments[pick] for pick in picks)])


def permute_1D_sparse_data(permute, lengths, values, weights=None, total=None):
    sizes, picks = (lengths.sum(1) if lengths.dim() == 2 else lengths).tolist(), permute.tolist()
    return lengths[permute], _take(values, sizes, picks), _take(weights, sizes, picks)


permute_2D_sparse_data = permute_1D_sparse_data


def permute_2D_sparse_data_input1D(permute, lengths, values, stride, weights=None, total=None):
    lengths, values, weights = permute_2D_sparse_data(permute, lengths.reshape(-1, stride), values, weights)
    return lengths.flatten(), values, weights


def keyed_jagged_index_select_dim1(values, lengths, offsets, indices, batch_size, weights=None, total=None):
    picks = [first + index for first in range(0, len(lengths), batch_size) for index in indices.tolist()]
    lengths, values, weights = permute_1D_sparse_data(torch.tensor(picks).long(), lengths, values, weights)
    return [values, lengths] if weights is None else [values, lengths, weights]


def invert_permute(permute):
    return permute.argsort().to(permute.dtype)


def expand_into_jagged_permute(permute, input_offset, output_offset, output_size):
    starts = input_offset.tolist()
    return input_offset.new_tensor([row for pick in permute.tolist() for row in range(starts[pick], starts[pick + 1])])


def segment_sum_csr(batch_size, csr_seg, values):
    ends = [end * batch_size for end in csr_seg.tolist()]
    sums = [values[start:end].sum(0, keepdim=True) for start, end in pairwise(ends)]
    return torch.cat([values[:0], *sums]).to(values.dtype)


def _route(id, world, size, blocks, boundaries):
    if boundaries is None:
        share = blocks // world
        return divmod(id, size * share) if id < size * blocks else (id % blocks // share, id // blocks)
    key = id if size else id % blocks * (boundaries[-1] // blocks)
    rank = bisect.bisect_right(boundaries, key) - 1
    rank, new = (rank, id - boundaries[rank]) if 0 <= rank < world else (key % world, id // world)
    return rank, new if size else id // blocks


def block_bucketize_sparse_features(
    lengths,
    indices,
    bucketize_pos,
    sequence,
    block_sizes,
    my_size,
    weights=None,
    batch_size_per_feature=None,
    max_B=-1,
    block_bucketize_pos=None,
    keep_orig_idx=False,
    total_num_blocks=None,
    keep_orig_idx_per_feature=None,
):
    features, modulus = len(block_sizes), 2 ** (8 * indices.element_size())
    batches = (
        [len(lengths) // features] * features if batch_size_per_feature is None else batch_size_per_feature.tolist()
    )
    keeps = [keep_orig_idx] * features if keep_orig_idx_per_feature is None else keep_orig_idx_per_feature.tolist()
    blocks = [my_size] * features if total_num_blocks is None else total_num_blocks.tolist()
    boundaries = [own.tolist() for own in block_bucketize_pos] if block_bucketize_pos else [None] * features
    feature_of_bag = [feature for feature, batch in enumerate(batches) for _ in range(batch)]
    bags = [[[] for _ in feature_of_bag] for _ in range(my_size)]
    inputs, sizes = enumerate(indices.tolist()), block_sizes.tolist()
    for bag, (f, length) in enumerate(zip(feature_of_bag, lengths.tolist(), strict=True)):
        for position in range(length):
            at, id = next(inputs)
            rank, new = _route(id % modulus, my_size, sizes[f], blocks[f], boundaries[f])
            bags[rank][bag].append((at, id if keeps[f] else (new + modulus // 2) % modulus - modulus // 2, position))
    order, ids, positions = indices.new_tensor([e for own in bags for bag in own for e in bag]).view(-1, 3).t()
    return (
        lengths.new_tensor([len(bag) for own in bags for bag in own]),
        ids,
        None if weights is None else weights[order],
        positions if bucketize_pos else None,
        invert_permute(order) if sequence else None,
    )


def regroup_keyed_tensor(pooled_embs, keys, lengths, groups):
    blocks = {}
    for tensor, own, widths in zip(pooled_embs, keys, lengths, strict=True):
        blocks.update(zip(own, tensor.split(widths, 1), strict=True))
    return [torch.cat([pooled_embs[0][:, :0], *(blocks[key] for key in group)], 1) for group in groups]


def permute_pooled_embs(pooled_embs, offsets, permute):
    return torch.cat([pooled_embs[:, offsets[pick] : offsets[pick + 1]] for pick in permute], 1)


def group_index_select_dim0(input_group, indices_group):
    return [source[indices] for source, indices in zip(input_group, indices_group, strict=True)]


def batch_index_select_dim0(inputs, indices, counts, rows, columns, by_sample=False):
    flat = inputs.split([height * width for height, width in zip(rows, columns, strict=True)])
    selected = group_index_select_dim0(
        list(map(torch.reshape, flat, zip(rows, columns, strict=True))), indices.split(counts)
    )
    return torch.cat(selected, 1).flatten() if by_sample else torch.cat([part.flatten() for part in selected])


def jagged_unique_indices(hash_size_cumsum, hash_size_offsets, offsets, indices):
    batch, ids = (len(offsets) - 1) // (len(hash_size_offsets) - 1), indices.tolist()
    edges = sorted(set(hash_size_offsets.tolist()))
    lengths, unique, reverse = [], [], []
    for first, last in pairwise(edges):
        own, bags = ids[offsets[first * batch] : offsets[last * batch]], (last - first) * batch
        distinct = sorted(set(own))
        reverse += [len(unique) + distinct.index(id) for id in own]
        unique += distinct
        lengths += [len(distinct[bag::bags]) for bag in range(bags)]
    ends = list(accumulate(lengths, initial=0))
    return (
        offsets.new_tensor(lengths),
        offsets.new_tensor(ends),
        indices.new_tensor(unique),
        indices.new_tensor(reverse),
    )
