# mypy: allow-untyped-defs
"""Attention's mask, in Triton: which rows meet, and which steps a tile has to take. Importing this imports Triton.

A `rule` is (length, history, context, back, forth), and means what `Mask` of `csrc/attention/mask.h` does. Positions
count from a sequence's first key. Without `MARKED` there are no context rows and no targets.
"""

import triton
import triton.language as tl


@triton.jit
def _reach(own, rule, MARKED: tl.constexpr):
    """The span of positions within reach of `own`."""
    length, history, context, back, forth = rule
    if MARKED:
        anchor = tl.maximum(context - 1, 0)
        place = tl.minimum(tl.maximum(own, anchor), history)
        begin = tl.where(place - back > anchor, place - back, 0)
        end = tl.where(own < history, tl.where(place + forth < history, place + forth + 1, length), history)
    else:
        begin, end = own - back, tl.minimum(own + forth + 1, length)
    return begin, end


@triton.jit
def meets(own, others, rule, OF_KEYS: tl.constexpr, MARKED: tl.constexpr):
    """[own, others]: whether the query of the two sees the key."""
    begin, end = _reach(own, rule, MARKED)
    met = (others[None, :] >= begin[:, None]) & (others[None, :] < end[:, None])
    if MARKED:
        history, context = rule[1], rule[2]
        prefix = tl.where(own < history, context, 0) if OF_KEYS else tl.where(own < context, history, 0)
        met = met | (others[None, :] == own[:, None]) | (others[None, :] < prefix[:, None])
    return met


@triton.jit
def _floor(position, origin, STEP: tl.constexpr):
    return tl.maximum(position - origin, 0) // STEP


@triton.jit
def _ceil(position, origin, STEP: tl.constexpr):
    return _floor(position + (STEP - 1), origin, STEP)


@triton.jit
def plan_walk(first, last, origin, rule, STEP: tl.constexpr, OF_KEYS: tl.constexpr, MARKED: tl.constexpr):
    """Sorts the steps of the other rows, which start at the position `origin`, for a tile from `first` to `last`.

    An inner step needs no mask, an edge step does, and the others are skipped. In order they are: the context rows,
    a gap, edges, inner steps, edges, a gap, and the tile's own targets. Returns how many inner and edge steps there
    are, and the route for `step_start`.
    """
    history, context = rule[1], rule[2]
    begin, first_end = _reach(first, rule, MARKED)
    last_begin, end = _reach(last, rule, MARKED)
    inner_end = tl.minimum(first_end, end)
    prefix = tl.full((), 0, tl.int32)
    if MARKED:
        end = tl.maximum(end, _reach(tl.maximum(tl.minimum(last, history - 1), first), rule, MARKED)[1])
        if OF_KEYS:
            prefix = tl.where(first < history, _ceil(context, origin, STEP), 0)
        else:
            end = tl.where(first < context, tl.maximum(end, history), end)
    low = tl.maximum(_floor(begin, origin, STEP), prefix)
    high = tl.maximum(_ceil(end, origin, STEP), low)
    inner_low = tl.minimum(tl.maximum(_ceil(last_begin, origin, STEP), low), high)
    inner = tl.maximum(_floor(inner_end, origin, STEP) - inner_low, 0)
    edges = prefix + high - low - inner
    own_low = high
    if MARKED:
        own_low = tl.maximum(_floor(first, origin, STEP), high)
        edges += tl.maximum(_ceil(last + 1, origin, STEP) - own_low, 0)
    live = (history >= 0) & (first <= last)
    return (tl.where(live, inner, 0), tl.where(live, edges, 0)), (prefix, low, inner_low, inner, high, own_low)


@triton.jit
def step_start(number, route, STEP: tl.constexpr, EDGE: tl.constexpr, MARKED: tl.constexpr):
    """The first row of an inner step or an edge step."""
    prefix, low, inner_low, inner, high, own_low = route
    if EDGE:
        step = number + low
        if MARKED:
            step = tl.where(number < prefix, number, step - prefix)
        step += tl.where(step >= inner_low, inner, 0)
        if MARKED:
            step += tl.where(step >= high, own_low - high, 0)
    else:
        step = number + inner_low
    return step * STEP
