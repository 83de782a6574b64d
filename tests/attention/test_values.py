"""Results and gradients against `plain.py`.

Triton compiles a kernel for each dtype, shape of a row, activation and tiling, with and without targets or context.
So most tests share those.
"""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opspack
from opspack.attention.kernels import tilings
from opspack.attention.kernels.tilings import Tiling
from opspack.runtime import dispatch
from tests.attention import plain
from tests.attention.plain import Case, check

each_activation = pytest.mark.parametrize("activation", ["softmax", "silu"])
HALF = Case(dtype=torch.float16)

MASKS = {
    "causal": {},
    "full": {"options": {"causal": False, "scale": 0.3, "divisor": 7}},
    "window": {"options": {"window": 9}, "margins": (3, 70)},
    "targets": {"options": {"context": 3}, "targets": (2, 0, 34, 0, 11)},
    "everything": {"options": {"context": 2, "window": 20, "causal": False}, "targets": (0, 0, 5, 0, 30)},
    "cached": {"queries": (1, 0, 0, 1, 40), "targets": (1, 0, 3, 0, 20), "margins": (2, 5)},
}


def variant(base, activation, options=None, **changes):
    return replace(base, options={"activation": activation, **(options or {})}, **changes)


@each_activation
@pytest.mark.parametrize("mask", MASKS)
def test_masks(backend, activation, mask):
    check(variant(HALF, activation, **MASKS[mask]), backend)


@st.composite
def cases(draw, activation, longest):
    lengths = draw(st.lists(st.integers(0, longest) | st.integers(longest // 2, longest), min_size=1, max_size=3))
    context = draw(st.sampled_from([0, 0, 1, 2, longest // 4]))
    options = {
        "activation": activation,
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.integers(1, longest)),
        "context": context,
        "divisor": draw(st.sampled_from([1, 0.5, 100])),
    }
    queries, targets = (
        draw(st.none() | st.tuples(*[st.integers(0, max(length - kept, 0)) for length in lengths]))
        for kept in (0, context)
    )
    margins = draw(st.tuples(*[st.sampled_from([0, 0, 1, 40])] * 2))
    return replace(HALF, lengths=tuple(lengths), options=options, queries=queries, targets=targets, margins=margins)


@each_activation
def test_random_masks(backend, activation, monkeypatch):
    """Tiles are small or sequences long, so that there are inner steps, edges and gaps."""
    if interpreted := dispatch.NATIVE.get(backend) == "cuda" and backend == "cpu":
        monkeypatch.setattr(tilings, "choose", lambda *_: Tiling(32, 16, 4, 1))
    else:
        monkeypatch.setattr(tilings, "kind_of", lambda *_: "medium")

    @settings(max_examples=3 if interpreted else 25)
    @given(cases(activation, 100 if interpreted else 400))
    def run(case):
        check(replace(case, heads=1 if interpreted else 2), backend)

    run()


@each_activation
@pytest.mark.parametrize(("dtype", "width", "v_width"), [(torch.float32, 1, 7), (torch.float64, 6, 40)], ids=str)
def test_wide_floats(backend, activation, dtype, width, v_width):
    check(variant(Case((5, 0, 37), dtype=dtype, width=width, v_width=v_width), activation), backend)


@each_activation
@pytest.mark.parametrize(("width", "v_width"), [(72, 64), (16, 160)], ids=str)
def test_widths_that_take_two_blocks(backend, activation, width, v_width):
    check(variant(replace(HALF, lengths=(5, 70), heads=1, width=width, v_width=v_width), activation), backend)


@each_activation
@pytest.mark.parametrize(
    ("width", "lengths"),
    [(64, (64, 1, 0, 33)), *((width, (700, 257)) for width in (64, 128, 192, 256)), (96, (130, 5, 64))],
    ids=str,
)
def test_model_shapes(device, activation, width, lengths):
    """Each kind of tiling, in the dtype that models train in."""
    case = Case(lengths, heads=3, width=width, v_width=width, dtype=torch.bfloat16)
    check(variant(case, activation, {"max_length": max(lengths)}), device)


@pytest.mark.parametrize("lengths", [(), (0, 0)], ids=str)
@pytest.mark.parametrize("margins", [(0, 0), (2, 3)], ids=str)
def test_empty_batches(backend, lengths, margins):
    check(replace(HALF, lengths=lengths, margins=margins), backend)


def test_no_heads_and_no_queries(backend):
    check(replace(HALF, heads=0), backend)
    check(replace(HALF, queries=(0,) * 5), backend)


def test_the_hint_may_be_wrong(backend):
    check(replace(HALF, lengths=(70, 1, 1), options={"max_length": 1}, margins=(1, 1)), backend)


LAYOUTS = {
    "one projection": lambda x: torch.cat([x, x, x], 2)[..., x.shape[2] : 2 * x.shape[2]],
    "heads first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "one head for all": lambda x: x[:, :1].expand_as(x),
    "every other column": lambda x: x.repeat_interleave(2, 2)[..., ::2],
    "odd address": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "odd strides": lambda x: torch.cat([x, x[..., :1]], 2)[..., :-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_arguments(backend, layout):
    (*heads, offsets), keywords = replace(HALF, lengths=(5, 20), targets=(1, 2)).arguments(backend)
    offsets, keywords["num_targets"] = (x.repeat_interleave(2)[::2] for x in (offsets, keywords["num_targets"]))
    views, grad = [LAYOUTS[layout](x) for x in heads], LAYOUTS[layout](torch.randn_like(heads[2]))
    found = plain.differentiate(opspack.jagged_attention, (*views, offsets), keywords, grad)
    copies = [x.clone(memory_format=torch.contiguous_format) for x in (*views, offsets, grad)]
    assert all(map(torch.equal, found, plain.differentiate(opspack.jagged_attention, copies[:4], keywords, copies[4])))


@each_activation
def test_a_nan_stays_in_its_sequence(backend, activation):
    arguments, keywords = variant(HALF, activation, lengths=(7, 9, 5), margins=(2, 3)).arguments(backend)
    grad, clean = torch.randn_like(arguments[2]), torch.zeros(26, dtype=torch.bool, device=backend)
    clean[2:9] = clean[18:23] = True
    expected = plain.differentiate(opspack.jagged_attention, arguments, keywords, grad)
    for tensor in *arguments[:3], grad:
        tensor[~clean] = torch.nan
    found = plain.differentiate(opspack.jagged_attention, arguments, keywords, grad)
    for result, wanted in zip(found, expected, strict=True):
        assert torch.equal(result[clean], wanted[clean]) and result[9:18].isnan().all()
        assert not result[:2].any() and not result[23:].any()


@each_activation
def test_extreme_scores(backend, activation):
    """Every score is from -40 to -40,000, where SiLU is 0 and an unshifted softmax divides 0 by 0."""
    (q, k, v, offsets), keywords = variant(HALF, activation, {"scale": 1.0}, lengths=(40,)).arguments(backend)
    q.zero_()[..., 0] = -torch.logspace(1, 4, 40, device=backend)[:, None]
    k[..., 0] = 4
    found, expected = (f(q, k, v, offsets, **keywords) for f in (opspack.jagged_attention, _in_float64))
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=5e-3 if activation == "softmax" else 1e-4)


def _in_float64(q, k, v, offsets, **keywords):
    return plain.attention(q.double(), k.double(), v.double(), offsets, **keywords)


def test_cached_queries_are_the_last_rows(backend):
    (q, k, v, offsets), keywords = replace(HALF, lengths=(9, 40), targets=(2, 5), options={"window": 7}).arguments(
        backend
    )
    rows, q_offsets = torch.tensor([7, 8, *range(41, 49)], device=backend), torch.tensor([0, 2, 10], device=backend)
    cached = opspack.jagged_attention(q[rows], k, v, offsets, q_offsets=q_offsets, **keywords)
    torch.testing.assert_close(cached, opspack.jagged_attention(q, k, v, offsets, **keywords)[rows])


@each_activation
def test_the_bits_repeat(device, activation):
    case = variant(Case((700, 257, 3, 900), heads=3, width=128, v_width=128, dtype=torch.bfloat16), activation)
    arguments, keywords = case.arguments(device)
    grad, threads = torch.randn_like(arguments[2]), torch.get_num_threads()
    first = plain.differentiate(opspack.jagged_attention, arguments, keywords, grad)
    try:
        for count in 2, 3:
            torch.set_num_threads(count)
            assert all(
                map(torch.equal, first, plain.differentiate(opspack.jagged_attention, arguments, keywords, grad))
            )
    finally:
        torch.set_num_threads(threads)


def test_very_many_sequences(device):
    """More sequences times heads than a grid's second dimension holds. With two rows each, the definition is dense."""
    q, k, v = (torch.randn(140_000, 2, width, device=device).half() for width in (24, 24, 8))
    found = opspack.jagged_attention(q, k, v, torch.arange(0, 140_001, 2, device=device))
    q, k, v = (x.float().unflatten(0, (-1, 2)).transpose(1, 2) for x in (q, k, v))
    scores = (q @ k.mT / 24**0.5).masked_fill(torch.ones(2, 2, device=device).triu(1).bool(), -torch.inf)
    torch.testing.assert_close(found.float(), (scores.softmax(3) @ v).transpose(1, 2).flatten(0, 1), rtol=0, atol=5e-3)


def test_autocast(device):
    arguments, keywords = Case().arguments(device)
    with torch.autocast(device, torch.float16):
        found = opspack.jagged_attention(arguments[0], arguments[1].half(), *arguments[2:], **keywords)
    assert torch.equal(found, opspack.jagged_attention(*[x.half() for x in arguments[:3]], arguments[3]))
