// FlashAttention-2 on the CPU, with an online softmax or with SiLU. A task owns one tile of rows of one head, and walks
// the rows that they meet a step at a time. The backward has tasks for keys and for queries, so no sum is shared.
#include <limits>
#include <vector>

#include "attention/batch.h"
#include "attention/mask.h"
#include "attention/panels.h"
#include "common/cpu.h"

constexpr int kMaxWidth = 256, kStep = 48;
static_assert(kTile <= kStep, "a step's buffer also serves to transpose a tile");
constexpr Number kLog2E = 1.4426950408889634;

struct Strided {
  T* data;
  i64 row_stride, head_stride, width;

  Rows rows(Span sequence, i64 head) const {
    return {data + sequence.begin * row_stride + head * head_stride, row_stride, int(width)};
  }
};

struct Args {
  Strided q, k, v, out;
  Strided grad, q_grad, k_grad, v_grad;
  Number* log_sums;  // [heads, queries]: the logarithms to base 2 of the softmax's denominators.
  Number* deltas;    // [heads, queries]: grad . out, times the divisor.
  i64 heads, behind, ahead;
  double scale, divisor;
  Batch batch;
};

// A tile, and which of the other rows each of its lanes meets.
class Tile {
 public:
  Sequence sequence;
  i64 head, first;
  int count;

  Tile(const Args& a, const Sequence& s, i64 head, i64 first, bool of_keys) : sequence(s), head(head), first(first) {
    const i64 length = s.keys.size(), skipped = length - s.queries.size();
    const i64 back = of_keys ? a.ahead : a.behind, forth = of_keys ? a.behind : a.ahead;
    const Mask mask = {length, length - s.targets, lesser(a.batch.context, length), back, forth, of_keys};
    count = lesser<i64>(kTile, (of_keys ? length : s.queries.size()) - first);
    others_ = of_keys ? Span{skipped, length} : Span{0, length};
    for (int r = 0; r < count; ++r) {
      mask.spans(first + r + (of_keys ? 0 : skipped), met_[r]);
      for (int n = 0; n < 3; ++n) {
        const Span span = met_[r][n];
        if (span.size()) any_[n] = {lesser(any_[n].begin, span.begin), greater(any_[n].end, span.end)};
      }
      all_ = {greater(all_.begin, met_[r][0].begin), lesser(all_.end, met_[r][0].end)};
    }
  }

  // Calls `visit(start, rows)` for the steps of other rows that some lane meets.
  template <class Visit>
  void walk(Visit visit) const {
    for (i64 at = others_.begin;;) {
      Span next = {kEndless, 0};
      for (const Span span : any_) {
        if (span.end > at && greater(span.begin, at) < next.begin) next = {greater(span.begin, at), span.end};
      }
      if (next.begin >= others_.end) return;
      at = lesser(next.begin + kStep, next.end);
      visit(next.begin - others_.begin, int(at - next.begin));
    }
  }

  // Sets what a lane does not meet, in the lines of a step, to `value`.
  void hide(Line* lines, i64 start, int rows, Number value) const {
    const i64 begin = others_.begin + start;
    for (int j = 0; j < rows; ++j) {
      const auto has = [&](Span span) { return span.begin <= begin + j && begin + j < span.end; };
      if (has(all_)) continue;
      for (int r = 0; r < count; ++r) {
        if (!(has(met_[r][0]) || has(met_[r][1]) || has(met_[r][2]))) lines[j].lanes[r] = value;
      }
    }
  }

 private:
  Span others_, met_[kTile][3], all_ = {0, kEndless}, any_[3] = {{kEndless, 0}, {kEndless, 0}, {kEndless, 0}};
};

template <class Body>
static void for_tiles(const Args& a, bool of_keys, int threads, Body body) {
  std::vector<i64> starts(a.batch.size() + 1);
  for (i64 i = 0; i < a.batch.size(); ++i) {
    starts[i + 1] = starts[i] + ceil_div<i64>((of_keys ? a.batch[i].keys : a.batch[i].queries).size(), kTile) * a.heads;
  }
  parallel_for(threads, starts.back(), [&](i64 task) {
    const i64 i = first_true(0ll, a.batch.size(), [&](i64 n) { return starts[n + 1] > task; });
    const i64 tiles = (starts[i + 1] - starts[i]) / a.heads, own = task - starts[i];
    body(Tile(a, a.batch[i], own / tiles, own % tiles * kTile, of_keys));
  });
}

// Zeroes the rows of a contiguous array that no sequence has. In an invalid batch that is all of them.
template <class Element>
static void zero_outside(const Args& a, const Offsets& offsets, Element* data, i64 width) {
  const Span live = a.batch.fault->head ? Span{} : Span{offsets[0], offsets[offsets.segments]};
  for (const Span rows : {Span{0, live.begin}, Span{live.end, offsets.limit}}) {
    if (rows.size() && width) std::memset(data + rows.begin * width, 0, rows.size() * width * sizeof(Element));
  }
}

static bool check(const Batch& batch) {
  batch.check_offsets(0, 1);
  if (!batch.fault->head) batch.check_sequences(0, 1);
  return !batch.fault->head;
}

static Line filled(Number value) {
  Line line;
  for (Vector& vector : line.vectors) vector = splat(value);
  return line;
}

INLINE Vector sigmoid(Vector x) { return 1 / (1 + power_of_two(x * -kLog2E)); }

// Where the tile's head and sequence start in `log_sums` and `deltas`.
static i64 statistics_start(const Args& a, const Tile& tile) {
  return tile.head * a.batch.queries.limit + tile.sequence.queries.begin;
}

// Turns a step's scores into weights against the greatest score so far, and rescales what earlier steps have summed.
static void softmax_step(Line* scores, int rows, Number scale, Line& peaks, Line& totals, Line* sums, int width) {
  for (int n = 0; n < kVectors; ++n) {
    Vector peak = peaks.vectors[n];
    for (int j = 0; j < rows; ++j) {
      const Vector x = scores[j].vectors[n] *= scale;
      peak = x > peak ? x : peak;
    }
    const Vector decay = power_of_two(peaks.vectors[n] - peak);
    Vector total = {};
    for (int j = 0; j < rows; ++j) total += scores[j].vectors[n] = power_of_two(scores[j].vectors[n] - peak);
    for (int column = 0; column < width; ++column) sums[column].vectors[n] *= decay;
    peaks.vectors[n] = peak, totals.vectors[n] = totals.vectors[n] * decay + total;
  }
}

static void attend_tile(const Args& a, const Tile& tile) {
  const Sequence& s = tile.sequence;
  const Rows k = a.k.rows(s.keys, tile.head), v = a.v.rows(s.keys, tile.head);
  const Number scale = a.scale;
  Panel<kMaxWidth> q, sums;
  Panel<kStep> scores;
  Number packed[kStep * kMaxWidth];
  Line peaks = filled(std::numeric_limits<Number>::lowest()), totals = {}, factors = filled(1 / a.divisor);
  a.q.rows(s.queries, tile.head).transpose(q, packed, tile.first, tile.count);
  std::memset(sums, 0, v.width * sizeof(Line));
  tile.walk([&](i64 start, int rows) {
    k.pack(packed, start, rows);
    multiply<false>(scores, packed, k.width, 1, q, rows, k.width);
    if (SOFTMAX) {
      tile.hide(scores, start, rows, -std::numeric_limits<Number>::infinity());
      softmax_step(scores, rows, scale * kLog2E, peaks, totals, sums, v.width);
    } else {
      for (int j = 0; j < rows; ++j) {
        for (Vector& x : scores[j].vectors) x = x * scale * sigmoid(x * scale);
      }
      tile.hide(scores, start, rows, 0);
    }
    v.pack(packed, start, rows);
    multiply<true>(sums, packed, 1, v.width, scores, v.width, rows);
  });
  for (int r = 0; SOFTMAX && r < tile.count; ++r) {
    factors.lanes[r] /= totals.lanes[r];
    a.log_sums[statistics_start(a, tile) + tile.first + r] = peaks.lanes[r] + std::log2(totals.lanes[r]);
  }
  a.out.rows(s.queries, tile.head).store(sums, factors, packed, tile.first, tile.count);
}

CPU_KERNEL(attend, Args) {
  const bool valid = check(a.batch);
  const Offsets& queries = a.batch.queries;
  zero_outside(a, queries, a.out.data, a.heads * a.out.width);
  for (i64 head = 0; SOFTMAX && head < a.heads; ++head) zero_outside(a, queries, a.log_sums + head * queries.limit, 1);
  if (valid) for_tiles(a, false, threads, [&](const Tile& tile) { attend_tile(a, tile); });
}

// The tile's rows are (x, y) = (k, v), and they meet (q, grad); or the reverse. Queries also leave their deltas.
template <bool OfKeys>
static void differentiate_tile(const Args& a, const Tile& tile) {
  const Sequence& s = tile.sequence;
  const Rows q = a.q.rows(s.queries, tile.head), grad = a.grad.rows(s.queries, tile.head);
  const Rows k = a.k.rows(s.keys, tile.head), v = a.v.rows(s.keys, tile.head);
  const i64 statistics = statistics_start(a, tile);
  const Number scale = a.scale;
  Panel<kMaxWidth> x, y, x_grad, y_grad;
  Panel<kStep> weights, score_grads;
  Number other_x[kStep * kMaxWidth], other_y[kStep * kMaxWidth];
  Line log_sums = {}, deltas = {};
  (OfKeys ? k : q).transpose(x, other_x, tile.first, tile.count);
  (OfKeys ? v : grad).transpose(y, other_y, tile.first, tile.count);
  if (SOFTMAX && !OfKeys) {
    a.out.rows(s.queries, tile.head).pack(other_x, tile.first, tile.count);
    for (int r = 0; r < tile.count; ++r) {
      Number dot = 0;
      for (int at = r * v.width; at < (r + 1) * v.width; ++at) dot += other_x[at] * other_y[at];
      deltas.lanes[r] = a.deltas[statistics + tile.first + r] = dot * a.divisor;
      log_sums.lanes[r] = a.log_sums[statistics + tile.first + r];
    }
  }
  std::memset(x_grad, 0, k.width * sizeof(Line));
  if (OfKeys) std::memset(y_grad, 0, v.width * sizeof(Line));
  tile.walk([&](i64 start, int rows) {
    (OfKeys ? q : k).pack(other_x, start, rows);
    (OfKeys ? grad : v).pack(other_y, start, rows);
    multiply<false>(weights, other_x, k.width, 1, x, rows, k.width);
    multiply<false>(score_grads, other_y, v.width, 1, y, rows, v.width);
    for (int j = 0; j < rows; ++j) {
      if (SOFTMAX && OfKeys) {
        log_sums = filled(a.log_sums[statistics + start + j]), deltas = filled(a.deltas[statistics + start + j]);
      }
      for (int n = 0; n < kVectors; ++n) {
        Vector &weight = weights[j].vectors[n], &score_grad = score_grads[j].vectors[n];
        if (SOFTMAX) {
          weight = power_of_two(weight * (scale * kLog2E) - log_sums.vectors[n]);
          score_grad = weight * (score_grad - deltas.vectors[n]);
        } else {
          const Vector gate = sigmoid(weight * scale);
          weight *= scale * gate;
          score_grad *= gate + weight * (1 - gate);
        }
      }
    }
    tile.hide(score_grads, start, rows, 0);
    multiply<true>(x_grad, other_x, 1, k.width, score_grads, k.width, rows);
    if (OfKeys) {
      tile.hide(weights, start, rows, 0);
      multiply<true>(y_grad, other_y, 1, v.width, weights, v.width, rows);
    }
  });
  const Rows result = OfKeys ? a.k_grad.rows(s.keys, tile.head) : a.q_grad.rows(s.queries, tile.head);
  result.store(x_grad, filled(a.scale / a.divisor), other_x, tile.first, tile.count);
  if (OfKeys) a.v_grad.rows(s.keys, tile.head).store(y_grad, filled(1 / a.divisor), other_y, tile.first, tile.count);
}

CPU_KERNEL(differentiate, Args) {
  const bool valid = check(a.batch);
  zero_outside(a, a.batch.queries, a.q_grad.data, a.heads * a.q.width);
  zero_outside(a, a.batch.keys, a.k_grad.data, a.heads * a.k.width);
  zero_outside(a, a.batch.keys, a.v_grad.data, a.heads * a.v.width);
  if (!valid) return;
  for_tiles(a, false, threads, [&](const Tile& tile) { differentiate_tile<false>(a, tile); });
  for_tiles(a, true, threads, [&](const Tile& tile) { differentiate_tile<true>(a, tile); });
}
