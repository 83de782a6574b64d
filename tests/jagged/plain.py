"""Each jagged op as a loop over segments in plain PyTorch. It shares no code with opspack's references."""

import itertools

import torch


def spans(offsets, limit=None):
    """The first `limit` rows of each segment."""
    pairs = itertools.pairwise(offsets.tolist())
    return [slice(begin, end if limit is None else min(end, begin + limit)) for begin, end in pairs]


def offsets_of(lengths, start=0):
    return torch.tensor([*itertools.accumulate(map(int, lengths), initial=start)])


def places(levels, max_lengths):
    """The rows that a padded tensor holds, and the flat place of each."""
    nodes = [(segment, segment) for segment in range(len(levels[0]) - 1)]
    for level, length in zip(levels, max_lengths, strict=True):
        children = [range(span.start, span.stop) for span in spans(level, length)]
        nodes = [(child, place * length + i) for node, place in nodes for i, child in enumerate(children[node])]
    return torch.tensor(nodes, dtype=torch.int64).view(-1, 2).unbind(1)


def pad(values, levels, max_lengths, padding=0):
    rows, slots = places(levels, max_lengths)
    out = values.new_full((len(levels[0]) - 1, *max_lengths, *values.shape[1:]), padding)
    out.flatten(0, len(levels))[slots] = values[rows]
    return out


def unpad(dense, levels, total):
    rows, slots = places(levels, dense.shape[1 : 1 + len(levels)])
    out = dense.new_zeros((total, *dense.shape[1 + len(levels) :]))
    out[rows] = dense.flatten(0, len(levels))[slots]
    return out


def add(x, offsets, y):
    return pad(x, [offsets], [y.shape[1]]) + y


def add_jagged(x, offsets, *ys):
    return x + unpad(sum(ys), [offsets], len(x))


def mul(x, offsets, y):
    return x * unpad(y, [offsets], len(x))


def _stack(parts, shape, like):
    return torch.stack(parts) if parts else like.new_zeros((0, *shape))


def reduce(values, offsets, how):
    function = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[how]
    parts = [(function if span.stop > span.start else torch.sum)(values[span], 0) for span in spans(offsets)]
    return _stack(parts, values.shape[1:], values)


def softmax(values, offsets, limit=None):
    out = torch.zeros_like(values)
    for span in spans(offsets, limit):
        out[span] = values[span].softmax(0)
    return out


def vector_product(v, values, offsets):
    heads = len(v) // (len(offsets) - 1) if len(v) else 1
    width = values.shape[1] // heads
    parts = [
        v[segment * heads + head, : span.stop - span.start] @ values[span, head * width : (head + 1) * width]
        for segment, span in enumerate(spans(offsets, v.shape[1]))
        for head in range(heads)
    ]
    return _stack(parts, (width,), values)


def dense_bmm(x, offsets, y, limit=None):
    out = x.new_zeros((len(x), y.shape[2]))
    for matrix, span in zip(y, spans(offsets, limit), strict=True):
        out[span] = x[span] @ matrix
    return out


def jagged_bmm(x, y, offsets, limit=None):
    return _stack([x[span].T @ y[span] for span in spans(offsets, limit)], (x.shape[1], y.shape[1]), x)


def _segments(values, lengths):
    return [values[span] for span in spans(offsets_of(lengths))]


def _join(parts, values, lengths):
    return torch.cat([values[:0], *parts]), lengths.new_tensor([len(part) for part in parts])


def index_select(values, lengths, indices, total=None):
    segments = _segments(values, lengths)
    return _join([segments[index] for index in indices.tolist()], values, lengths)


def slice_each(values, lengths, start, size, total=None):
    pairs = zip(_segments(values, lengths), start.tolist(), strict=True)
    return _join([segment[first : first + size] for segment, first in pairs], values, lengths)


def masked_select(values, lengths, mask, check=True, total=None):
    pairs = zip(_segments(values, lengths), _segments(mask, lengths), strict=True)
    return _join([segment[keep] for segment, keep in pairs], values, lengths)


def concat(a, a_offsets, b, b_offsets):
    pairs = zip(spans(a_offsets), spans(b_offsets), strict=True)
    return torch.cat([a[:0], *(part for left, right in pairs for part in (a[left], b[right]))])


def split(values, a_offsets, b_offsets, total=None):
    lengths = torch.stack([a_offsets.diff(), b_offsets.diff()], 1).flatten()
    parts = _segments(values, lengths)
    return torch.cat([values[:0], *parts[::2]]), torch.cat([values[:0], *parts[1::2]])
