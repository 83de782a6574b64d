// Segmented reductions: the CPU's twin of segments.cu and dots.cu. Here N is 1.
#include "jagged/numbers.h"
#include "jagged/tasks.h"

INLINE Vector larger(Vector x, Vector y) { return y > x ? y : x; }
INLINE Vector reciprocal(Vector x) { return 1 / x; }

// For x <= 0 or NaN.
template <class V>
INLINE V exponential(V x) {
  if constexpr (kSame<V, Floats>) {
    // e^x = 2^n e^r, with |r| <= ln(2) / 2. Adding 1.5 * 2^23 rounds to n, and leaves n in the low bits.
    const Floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Floats series = r * (1.0f / 5040) + 1.0f / 720;
    constexpr float kRest[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
#pragma GCC unroll 6
    for (const float coefficient : kRest) series = series * r + coefficient;
    return x < -87.0f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
  } else {
    for (int i = 0; i < kCount; ++i) x[i] = __builtin_exp(x[i]);
    return x;
  }
}

#include "jagged/columns.h"

using Op = OP<Vector>;
constexpr int kUnroll = 4;

constexpr int kChunkShift = 8;  // The launcher cuts by it.
constexpr i64 kMaxPieceRows = 2 << kChunkShift;
constexpr int kBlockVectors = 64;

// Up to kBlockVectors of neighbouring columns of a piece, within one head. Rows are read in the order they are stored.
struct Columns {
  const Args& a;
  const Piece& piece;
  const Number* weights;  // Of the piece's rows.
  const i64 width, first, size;
  Op* const ops;

  // Calls `body(op, column, count)` for each vector of columns.
  template <class Body>
  INLINE void each(Body body) const {
    for (i64 at = 0; at < size; at += kCount) body(ops[at / kCount], first + at, int(lesser<i64>(size - at, kCount)));
  }

  void open() const {
    each([&](Op& op, i64 column, int count) {
      op = Op();
      if (!Op::kReadsSegment) return;
      op.grad = read(a.segment_grads + piece.segment * width + column, count);
      if (Op::kReadsValues) op.result = read(a.segment_results + piece.segment * width + column, count);
    });
  }

  INLINE Vector x(i64 row, i64 column, int count) const {
    return Op::kReadsValues ? read(a.values + row * width + column, count) : Vector{};
  }
  INLINE Vector y(i64 row, i64 column, int count) const {
    if (WEIGHTED) return splat(weights[row - piece.live.begin]);
    return Op::kReadsGrads ? read(a.per_row + row * width + column, count) : Vector{};
  }

  template <int U>
  INLINE void add(i64 row) const {
    each([&](Op& op, i64 column, int count) {
      Vector xs[U], ys[U];
#pragma GCC unroll 4
      for (int u = 0; u < U; ++u) xs[u] = x(row + u, column, count), ys[u] = y(row + u, column, count);
      op.add(xs, ys);
    });
  }

  void add_rows() const {
    i64 row = piece.live.begin;
    for (; row + kUnroll <= piece.live.end; row += kUnroll) add<kUnroll>(row);
    for (; row < piece.live.end; ++row) add<1>(row);
  }

  INLINE Number* partial(i64 chunk, int k) const { return a.partials + (chunk * Op::kState + k) * width; }

  void save(i64 chunk) const {
    each([&](Op& op, i64 column, int count) {
      for (int k = 0; k < Op::kState; ++k) write(partial(chunk, k) + column, op.state[k], count);
    });
  }

  void merge_saved(i64 chunk) const {
    each([&](Op& op, i64 column, int count) {
      Vector other[2] = {};
      for (int k = 0; k < Op::kState; ++k) other[k] = read(partial(chunk, k) + column, count);
      op.merge(other);
    });
  }

  __attribute__((noinline)) void finish() const {
    each([&](Op& op, i64 column, int count) {
      op.close(piece.whole.size(), a.mean);
      if (!Op::kWritesRows) write(a.out + piece.segment * width + column, op.value(Vector{}, Vector{}), count);
    });
    for (i64 row = piece.live.begin; Op::kWritesRows && row < piece.live.end; ++row) {
      each([&](Op& op, i64 column, int count) {
        write(a.out + row * width + column, op.value(x(row, column, count), y(row, column, count)), count);
      });
    }
  }
};

template <class Body>
static void for_columns(const Args& a, const Piece& piece, Body body) {
  constexpr i64 kBlock = kBlockVectors * kCount;
  alignas(Op) u8 ops[kBlockVectors * sizeof(Op)];  // `open` sets only those in use.
  Number weights[kMaxPieceRows];
  for (i64 head = 0; head < a.heads; ++head) {
    if (WEIGHTED) {
      const T* first = a.per_row + (piece.segment * a.heads + head) * a.cut.max_length;
      first += piece.live.begin - piece.whole.begin;
      for_vectors(piece.live.size(), [&](i64 at, int count) { write(weights + at, read(first + at, count)); });
    }
    for (i64 at = 0; at < a.width; at += kBlock) {
      const i64 first = head * a.width + at, size = lesser(a.width - at, kBlock);
      const Columns columns = {a, piece, weights, a.heads * a.width, first, size, reinterpret_cast<Op*>(ops)};
      columns.open();
      body(columns);
    }
  }
}

CPU_KERNEL(reduce_segments, Args) {
  const auto reduce = [&](const Piece& piece, i64 chunk) {
    const bool is_partial = Op::kState && chunk >= 0;
    if (is_partial) a.owners[chunk] = piece.segment;
    if (piece.segment < 0) return;
    for_columns(a, piece, [&](const Columns& columns) {
      if (Op::kState) columns.add_rows();
      is_partial ? columns.save(chunk) : columns.finish();
    });
  };
  T* rows = Op::kWritesRows ? a.out : nullptr;
  if (!for_pieces(a.cut, a.fault, threads, rows, a.heads * a.width * sizeof(T), reduce) || !Op::kState) return;

  for_long_segments(a.cut, a.owners, threads, [&](const Piece& piece, Span slots) {
    for_columns(a, piece, [&](const Columns& columns) {
      for (i64 chunk = slots.begin; chunk < slots.end; ++chunk) columns.merge_saved(chunk);
      Op::kWritesRows ? columns.save(slots.begin) : columns.finish();
    });
  });
  if (!Op::kWritesRows) return;
  parallel_for(threads, a.cut.chunks, [&](i64 chunk) {
    if (a.owners[chunk] < 0) return;
    const Piece piece = a.cut.of_chunk(chunk, a.owners[chunk]);
    for_columns(a, piece, [&](const Columns& columns) {
      columns.merge_saved(a.cut.slots(piece.whole).begin);
      columns.finish();
    });
  });
}

#if WEIGHTED
template <class V>
INLINE Number sum_lanes(V x) {
  if constexpr (kSame<V, Floats>) {
    return sum(x);
  } else {
    Number total = 0;
    for (int i = 0; i < kCount; ++i) total += x[i];
    return total;
  }
}

CPU_KERNEL(dot_rows, Args) {
  for_pieces(a.cut, a.fault, threads, nullptr, 0, [&](const Piece& piece, i64) {
    for (i64 head = 0; head < a.heads && piece.segment >= 0; ++head) {
      const i64 line = piece.segment * a.heads + head;
      const T* grad = a.segment_grads + line * a.width;
      Number dots[kMaxPieceRows];
      for (i64 r = 0; r < piece.live.size(); ++r) {
        const T* row = a.values + ((piece.live.begin + r) * a.heads + head) * a.width;
        Vector sums = {};
        for_vectors(a.width, [&](i64 at, int count) { sums += read(row + at, count) * read(grad + at, count); });
        dots[r] = sum_lanes(sums);
      }
      T* out = a.out + line * a.cut.max_length + (piece.live.begin - piece.whole.begin);
      for_vectors(piece.live.size(), [&](i64 at, int count) { write(out + at, read(dots + at, count), count); });
    }
  });
}
#endif
