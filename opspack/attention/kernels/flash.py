# mypy: allow-untyped-defs, disable-error-code="assignment"
"""FlashAttention-2 in Triton, with an online softmax or with SiLU. Importing this imports Triton.

A program takes one head of one tile of `csrc/attention/list_tiles.cu`, and walks the rows that the tile meets. In the
backward it does so twice, for the tile's keys and for its queries. That takes seven products where five would do, but
no sum is shared between programs, so there are no atomics and the bits repeat.

A `matrix` is one head of one sequence: its address, its row stride and its number of rows. Row strides are compiled in,
which saves a register pair for each load. A head stride may change with the batch, and comes in packs of `PACK`
elements, which tells the compiler how rows are aligned.

Triton pads a block to a power of two. So `blocks` are some rows of a matrix as a tuple of one block, or of two side by
side where that saves padding, as 128 and 64 columns do for a width of 192.
"""

import triton
import triton.language as tl

from opspack.attention.kernels.masks import meets, plan_walk, step_start

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3e38)
TILE_WORDS = tl.constexpr(8)
MOST_SUMS = tl.constexpr(256)
_VARYING = ["heads", "rows", "behind", "ahead", "context", "q_head", "k_head", "v_head", "grad_head"]


@triton.constexpr_function
def _padded(width):
    return max(1 << (width - 1).bit_length(), 16)


@triton.constexpr_function
def _left(width):
    """The columns of the first block. Narrow rows are not worth a second."""
    padded = max(1 << (width - 1).bit_length(), 16)
    return padded // 2 if padded >= 128 and 4 * width <= 3 * padded else padded


@triton.jit
def _find_work(tiles, heads):
    """The program's head and first tile, the distance to its next tile, and the number of tiles."""
    return tl.program_id(0) % heads, tl.program_id(0) // heads, tl.num_programs(0) // heads, tl.load(tiles)


@triton.jit
def _read_tile(tiles, slot):
    record = tiles + (slot + 1).to(tl.int64) * TILE_WORDS
    starts = tl.load(record).to(tl.int64), tl.load(record + 1).to(tl.int64)
    return starts[0], starts[1], tl.load(record + 2), tl.load(record + 3), tl.load(record + 4), tl.load(record + 5)


@triton.jit
def _input(data, ROW: tl.constexpr, head_stride, start, count, head, PACK: tl.constexpr):
    return data + (start * ROW + head.to(tl.int64) * head_stride * PACK), tl.full((), ROW, tl.int32), count


@triton.jit
def _output(data, heads, start, count, head, WIDTH: tl.constexpr):
    return data + (start * heads + head) * WIDTH, heads * WIDTH, count


@triton.jit
def _addresses(matrix, first, ROWS: tl.constexpr, COLUMN: tl.constexpr, WIDTH: tl.constexpr):
    """Of the block from the row `first` and from `COLUMN` on, with which rows and which columns exist."""
    data, stride, count = matrix
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, _padded(WIDTH))[None, :]
    corner = data + (first.to(tl.int64) * stride + COLUMN)
    return corner + (rows * stride + columns), rows < count - first, columns < WIDTH


@triton.jit
def _load_block(matrix, first, ROWS: tl.constexpr, COLUMN: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    """A neighbour's rows must not be read even for a weight of 0, since they may be NaN."""
    addresses, rows, columns = _addresses(matrix, first, ROWS, COLUMN, WIDTH)
    if EDGE:
        block = tl.load(addresses, rows & columns, other=0.0)
    elif _padded(WIDTH) > WIDTH:
        block = tl.load(addresses, columns, other=0.0)
    else:
        block = tl.load(addresses)
    return block


@triton.jit
def _load(matrix, first, ROWS: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    LEFT: tl.constexpr = _left(WIDTH)
    if LEFT < WIDTH:
        left = _load_block(matrix, first, ROWS, 0, LEFT, EDGE)
        blocks = left, _load_block(matrix, first, ROWS, LEFT, WIDTH - LEFT, EDGE)
    else:
        blocks = (_load_block(matrix, first, ROWS, 0, WIDTH, EDGE),)
    return blocks


@triton.jit
def _store_block(matrix, first, block, COLUMN: tl.constexpr, WIDTH: tl.constexpr):
    addresses, rows, columns = _addresses(matrix, first, block.shape[0], COLUMN, WIDTH)
    tl.store(addresses, block.to(addresses.dtype.element_ty), rows & columns)


@triton.jit
def _store(matrix, first, blocks, WIDTH: tl.constexpr):
    LEFT: tl.constexpr = _left(WIDTH)
    if LEFT < WIDTH:
        _store_block(matrix, first, blocks[0], 0, LEFT)
        _store_block(matrix, first, blocks[1], LEFT, WIDTH - LEFT)
    else:
        _store_block(matrix, first, blocks[0], 0, WIDTH)


@triton.jit
def _zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    LEFT: tl.constexpr = _left(WIDTH)
    if LEFT < WIDTH:
        blocks = tl.full((ROWS, LEFT), 0, tl.float32), tl.full((ROWS, _padded(WIDTH - LEFT)), 0, tl.float32)
    else:
        blocks = (tl.full((ROWS, LEFT), 0, tl.float32),)
    return blocks


@triton.jit
def _times(blocks, factor):
    return [block * factor for block in blocks]


@triton.jit
def _dots(blocks, others, PRECISION: tl.constexpr):
    """Of each row of `blocks` with each of `others`."""
    dots = tl.dot(blocks[0], tl.trans(others[0]), input_precision=PRECISION)
    if len(blocks) > 1:
        dots = tl.dot(blocks[1], tl.trans(others[1]), dots, input_precision=PRECISION)
    return dots


@triton.jit
def _add_rows(sums, weights, blocks, PRECISION: tl.constexpr):
    """sums + weights @ blocks."""
    weights = weights.to(blocks[0].dtype)
    added = (tl.dot(weights, blocks[0], sums[0], input_precision=PRECISION),)
    if len(blocks) > 1:
        added = added[0], tl.dot(weights, blocks[1], sums[1], input_precision=PRECISION)
    return added


@triton.jit
def _silu(scores, scale, TANH: tl.constexpr):
    """silu(x) and sigmoid(x), for x = scores * scale. The GPU's tanh is one instruction, and enough for 16 bits."""
    if TANH:
        half = scores * (0.5 * scale)
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
        weights, gates = half * tanh + half, 0.5 * tanh + 0.5
    else:
        gates = 1 / (1 + tl.exp2(scores * (-LOG2_E * scale)))
        weights = scores * scale * gates
    return weights, gates


@triton.jit(do_not_specialize=_VARYING)
def attend(
    q, Q_ROW: tl.constexpr, q_head, k, K_ROW: tl.constexpr, k_head, v, V_ROW: tl.constexpr, v_head,
    out, log_sums, tiles, heads, rows, behind, ahead, context, scale, factor,
    QK: tl.constexpr, V: tl.constexpr, PACK: tl.constexpr, SOFTMAX: tl.constexpr, MARKED: tl.constexpr,
    TANH: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, REPEATS: tl.constexpr,
):  # fmt: skip
    head, slot, slots, count = _find_work(tiles, heads)
    if slot >= count:
        return
    for turn in tl.range((count - slot - 1) // slots + 1 if REPEATS else 1, disable_licm=True):
        query_start, key_start, queries, keys, history, first = _read_tile(tiles, slot + turn * slots)
        own = _load(_input(q, Q_ROW, q_head, query_start, queries, head, PACK), first, TILE, QK, True)
        k_matrix = _input(k, K_ROW, k_head, key_start, keys, head, PACK)
        v_matrix = _input(v, V_ROW, v_head, key_start, keys, head, PACK)
        rule = keys, history, tl.minimum(context, keys), behind, ahead
        position = keys - queries + first
        counts, route = plan_walk(position, tl.minimum(position + TILE, keys) - 1, 0, rule, STEP, False, MARKED)
        sums = _zeros(TILE, V)
        peaks, totals = tl.full((TILE,), LOWEST, tl.float32), tl.full((TILE,), 0, tl.float32)
        for EDGE in tl.static_range(2):
            for number in range(counts[EDGE]):
                start = step_start(number, route, STEP, EDGE, MARKED)
                k_rows, v_rows = _load(k_matrix, start, STEP, QK, EDGE), _load(v_matrix, start, STEP, V, EDGE)
                scores = _dots(own, k_rows, PRECISION)
                if not SOFTMAX:
                    scores = _silu(scores, scale, TANH)[0]
                if EDGE:
                    met = meets(position + tl.arange(0, TILE), start + tl.arange(0, STEP), rule, False, MARKED)
                    scores = tl.where(met, scores, float("-inf") if SOFTMAX else 0.0)
                if SOFTMAX:
                    raised = tl.maximum(peaks, tl.max(scores, 1) * (scale * LOG2_E))
                    scores, decay = tl.exp2(scores * (scale * LOG2_E) - raised[:, None]), tl.exp2(peaks - raised)
                    peaks, totals, sums = raised, totals * decay + tl.sum(scores, 1), _times(sums, decay[:, None])
                sums = _add_rows(sums, scores, v_rows, PRECISION)
        if SOFTMAX:
            totals = tl.where(history < 0, 1.0, totals)
            sums = _times(sums, (factor / totals)[:, None])
            lines = first + tl.arange(0, TILE)
            results = tl.where(history < 0, 0.0, peaks + tl.log2(totals))
            tl.store(log_sums + (head.to(tl.int64) * rows + query_start) + lines, results, lines < queries)
        else:
            sums = _times(sums, factor)
        _store(_output(out, heads, query_start, queries, head, V), first, sums, V)


@triton.jit(do_not_specialize=_VARYING)
def sum_deltas(
    grad, GRAD_ROW: tl.constexpr, grad_head, out, deltas, heads, rows, divisor,
    V: tl.constexpr, PACK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """deltas[head, row] = grad[row, head] . out[row, head] * divisor, which a softmax's gradient subtracts."""
    head, first = tl.program_id(0) % heads, tl.program_id(0) // heads * ROWS
    grads = _load_block(_input(grad, GRAD_ROW, grad_head, 0, rows, head, PACK), first, ROWS, 0, V, True)
    outs = _load_block(_output(out, heads, 0, rows, head, V), first, ROWS, 0, V, True)
    lines, dots = first + tl.arange(0, ROWS), tl.sum(grads.to(tl.float32) * outs.to(tl.float32), 1)
    tl.store(deltas + head.to(tl.int64) * rows + lines, dots * divisor, lines < rows)


@triton.jit
def _load_statistics(statistics, first, count, ROWS: tl.constexpr, EDGE: tl.constexpr):
    lines = first + tl.arange(0, ROWS)
    if EDGE:
        pair = tl.load(statistics[0] + lines, lines < count, 0.0), tl.load(statistics[1] + lines, lines < count, 0.0)
    else:
        pair = tl.load(statistics[0] + lines), tl.load(statistics[1] + lines)
    return pair


@triton.jit
def _sum_grads(
    own, others, statistics, first, rule, scale, OF_KEYS: tl.constexpr,
    QK: tl.constexpr, V: tl.constexpr, SOFTMAX: tl.constexpr, MARKED: tl.constexpr,
    TANH: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The unscaled gradients of a tile of `own`, (x, y) = (k, v), which meets (q, grad); or the reverse."""
    x, y = _load(own[0], first, TILE, QK, True), _load(own[1], first, TILE, V, True)
    keys = rule[0]
    position, origin = keys - own[0][2] + first, keys - others[0][2]
    counts, route = plan_walk(position, tl.minimum(position + TILE, keys) - 1, origin, rule, STEP, OF_KEYS, MARKED)
    x_grad, y_grad = _zeros(TILE, QK), _zeros(TILE, V)
    if SOFTMAX and not OF_KEYS:
        own_log_sums, own_deltas = _load_statistics(statistics, first, own[0][2], TILE, True)
    for EDGE in tl.static_range(2):
        for number in range(counts[EDGE]):
            start = step_start(number, route, STEP, EDGE, MARKED)
            other_x, other_y = _load(others[0], start, STEP, QK, EDGE), _load(others[1], start, STEP, V, EDGE)
            scores, weight_grads = _dots(x, other_x, PRECISION), _dots(y, other_y, PRECISION)
            if not SOFTMAX:
                weights, gates = _silu(scores, scale, TANH)
                score_grads = weight_grads * (gates + weights - weights * gates)
            elif OF_KEYS:
                log_sums, deltas = _load_statistics(statistics, start, others[0][2], STEP, EDGE)
                weights = tl.exp2(scores * (scale * LOG2_E) - log_sums[None, :])
                score_grads = weights * (weight_grads - deltas[None, :])
            else:
                weights = tl.exp2(scores * (scale * LOG2_E) - own_log_sums[:, None])
                score_grads = weights * (weight_grads - own_deltas[:, None])
            if EDGE:
                met = meets(position + tl.arange(0, TILE), origin + start + tl.arange(0, STEP), rule, OF_KEYS, MARKED)
                weights, score_grads = tl.where(met, weights, 0.0), tl.where(met, score_grads, 0.0)
            if OF_KEYS:
                y_grad = _add_rows(y_grad, weights, other_y, PRECISION)
            x_grad = _add_rows(x_grad, score_grads, other_x, PRECISION)
    return x_grad, y_grad


@triton.jit(do_not_specialize=_VARYING)
def differentiate(
    q, Q_ROW: tl.constexpr, q_head, k, K_ROW: tl.constexpr, k_head, v, V_ROW: tl.constexpr, v_head,
    grad, GRAD_ROW: tl.constexpr, grad_head, q_grad, k_grad, v_grad, log_sums, deltas,
    tiles, heads, rows, behind, ahead, context, scale, factor,
    QK: tl.constexpr, V: tl.constexpr, PACK: tl.constexpr, SOFTMAX: tl.constexpr, MARKED: tl.constexpr,
    TANH: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, REPEATS: tl.constexpr,
):  # fmt: skip
    """One program has all the walks, so that a short sequence is read from memory once.

    If the registers cannot hold the gradients of both k and v, each gets a walk. The compiler drops what is not stored.
    """
    WALKS: tl.constexpr = 3 if _padded(QK) + _padded(V) > MOST_SUMS else 2
    head, slot, slots, count = _find_work(tiles, heads)
    if slot >= count:
        return
    for turn in tl.range((count - slot - 1) // slots + 1 if REPEATS else 1, disable_licm=True):
        query_start, key_start, queries, keys, history, first = _read_tile(tiles, slot + turn * slots)
        of_keys = (
            _input(k, K_ROW, k_head, key_start, keys, head, PACK),
            _input(v, V_ROW, v_head, key_start, keys, head, PACK),
        )
        of_queries = (
            _input(q, Q_ROW, q_head, query_start, queries, head, PACK),
            _input(grad, GRAD_ROW, grad_head, query_start, queries, head, PACK),
        )
        line = head.to(tl.int64) * rows + query_start
        statistics = (log_sums + line, deltas + line) if SOFTMAX else (line, line)

        for walk in tl.static_range(WALKS):
            if walk == 0:
                own, others, back, forth = of_queries, of_keys, behind, ahead
            else:
                own, others, back, forth = of_keys, of_queries, ahead, behind
            rule = keys, history, tl.minimum(context, keys), back, forth
            x_grad, y_grad = _sum_grads(
                own, others, statistics, first, rule, scale, walk > 0,
                QK, V, SOFTMAX, MARKED, TANH, PRECISION, TILE, STEP,
            )  # fmt: skip
            x_grad, y_grad = _times(x_grad, scale * factor), _times(y_grad, factor)
            if walk == 0:
                _store(_output(q_grad, heads, query_start, queries, head, QK), first, x_grad, QK)
            if walk == 1:
                _store(_output(k_grad, heads, key_start, keys, head, QK), first, x_grad, QK)
            if walk == WALKS - 1:
                _store(_output(v_grad, heads, key_start, keys, head, V), first, y_grad, V)
