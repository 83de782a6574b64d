"""Draws for attention."""

from functools import partial

import torch

import opspack
from tests.differential.draws import quarters
from tests.differential.harness import differentiated
from tests.jagged.plain import offsets_of


def _attend(q, k, v, offsets, q_offsets, num_targets, **options):
    return opspack.jagged_attention(q, k, v, offsets, q_offsets=q_offsets, num_targets=num_targets, **options)


def _attention(draw):
    """Triton compiles a kernel for each shape of a row and each option, so there the style fixes those."""
    by_style = draw.widths_select_kernels
    emulated = by_style and draw.budget < 2**16  # Triton's interpreter is slow, and has no bfloat16.
    dtypes = [torch.float16, torch.float32, *[torch.bfloat16, torch.float64] * (not emulated)]
    dtype = draw.option("attention dtype", dtypes)
    if by_style:
        heads, width, v_width = draw.option("heads", [(2, 24, 8), (1, 64, 64), (3, 7, 33), (1, 128, 256)])
    else:
        heads, width, v_width = draw.size(3, 1), draw.width(256), draw.width(256)
    lengths = draw.split(draw.size(100 if emulated else 700), draw.size(4 if emulated else 30))
    context = draw.choice([0, 0, 1, draw.size(50)])
    counts = (torch.rand(len(lengths)) * (lengths + 1)).long() if draw.chance(0.3) else None
    targets = (torch.rand(len(lengths)) * ((lengths - context).clamp(min=0) + 1)).to(draw.index_dtype)
    if not (draw.option("marked", [True, False]) if by_style else draw.chance()):
        context, targets = 0, None

    def cut(own):
        offsets = offsets_of(own, draw.choice([0, 0, 3]))
        return offsets.to(draw.offset_dtype), int(offsets[-1]) + draw.choice([0, 0, draw.size(80)])

    offsets, rows = cut(lengths)
    q_offsets, queries = (None, rows) if counts is None else cut(counts)
    options = {
        "activation": draw.option("activation", ["softmax", "silu"]) if by_style else draw.choice(["softmax", "silu"]),
        "causal": draw.chance(0.7),
        "scale": draw.choice([None, 0.125]),
        "divisor": draw.choice([1, 16]),
        "window": draw.choice([None, draw.size(200, 1)]),
        "context": context,
        "max_length": None if by_style else draw.choice([None, draw.size(900)]),
    }
    shapes = (queries, heads, width), (rows, heads, width), (rows, heads, v_width)
    draw.spoil(offsets, q_offsets, targets, edges=[rows + 1, queries + 1])
    arguments = *(quarters(*shape, dtype=dtype) for shape in shapes), offsets, q_offsets, targets
    return differentiated(partial(_attend, **options), *arguments, rounds_in=dtype)


CASES = {"jagged_attention": _attention}
