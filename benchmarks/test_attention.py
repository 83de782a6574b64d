"""`jagged_attention`, beside torch's `varlen_attn` on a GPU, and beside padded attention on the CPU.

Both peers compute a softmax, so SiLU has none here. Neither has targets, which hide only a few of the scores.
`-n 16 --benchmark-disable` compiles the kernels in parallel, for a timed run after it.
"""

from functools import partial

import pytest
import torch
from torch.nn import functional

import opspack
from benchmarks.attention_shapes import STANDARD, seeded

each_direction = pytest.mark.parametrize("direction", ["forward", "backward"])


def varlen(q, k, v, offsets, max_length, window, num_targets):
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(q, k, v, offsets, offsets, max_length, max_length, window_size=(window or -1, 0))


def padded(q, k, v, offsets, max_length, window, num_targets):
    heads = [opspack.jagged_to_padded_dense(x, offsets, max_length).transpose(1, 2) for x in (q, k, v)]
    mask = torch.ones(max_length, max_length, dtype=torch.bool).tril().triu(-window) if window else None
    out = functional.scaled_dot_product_attention(*heads, mask, is_causal=not window)
    return opspack.dense_to_jagged(out.transpose(1, 2), [offsets], len(q))


def run(measure, device, group, case, shape, contender, activation, direction):
    q, k, v, grad, offsets, keywords = (shape if device == "cuda" else shape.for_cpu()).inputs(device)
    peer = partial(varlen if device == "cuda" else padded, q, k, v, offsets, **keywords)
    ours = partial(opspack.jagged_attention, q, k, v, offsets, activation=activation, **keywords)
    call = ours if contender == "opspack" else peer
    if direction == "backward":
        call = partial(torch.autograd.grad, call(), (q, k, v), grad, retain_graph=True)
    measure(f"{group} {direction}", case, contender, call, (4 if direction == "forward" else 7) * q.nbytes)
    if contender == "opspack" and activation == "softmax" and not shape.targets:
        expected = [peer()] if direction == "forward" else torch.autograd.grad(peer(), (q, k, v), grad)
        for found, wanted in zip([call()] if direction == "forward" else call(), expected, strict=True):
            assert (found - wanted).float().norm() < 0.01 * wanted.float().norm()


@each_direction
@pytest.mark.parametrize(
    ("contender", "activation"), [("opspack", "silu"), ("opspack", "softmax"), ("torch", "softmax")]
)
@pytest.mark.parametrize("name", STANDARD)
def test_standard(measure, device, name, contender, activation, direction):
    run(measure, device, f"attention {activation}", name, STANDARD[name], contender, activation, direction)


@each_direction
@pytest.mark.parametrize("contender", ["opspack", "torch"])
@pytest.mark.parametrize("seed", range(20))
def test_seeded(measure, device, seed, contender, direction):
    shape = seeded(seed)
    run(measure, device, "seeded attention", f"{seed}: {shape}", shape, contender, "softmax", direction)
