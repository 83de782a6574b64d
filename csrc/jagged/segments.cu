// A segmented reduction of each column by OP, one of columns.h, with a result for the segment or for each row.
//
// `reduce_pieces` finishes the short segments, and leaves a partial result for each piece of a long one. Rounds of
// `merge_pieces` combine those in a fixed tree. If rows get results, `finish_pieces` then writes them.
#include "jagged/workers.cuh"

using Op = OP<Number>;
constexpr int kUnroll = UNROLL;
constexpr int kFanIn = 64;  // Of the tree.

// A lane's N columns.
struct Columns {
  const Args& a;
  const Worker& worker;
  const u32 width, column;
  const bool active;
  Op ops[N];

  INLINE Columns(const Args& a, const Worker& worker)
      : a(a), worker(worker), width(a.heads * a.width), column(worker.slice * worker.group + worker.lane),
        active(column < width) {}

  INLINE void open(i64 segment) {
    if (!Op::kReadsSegment || !active || segment < 0) return;
    const Row grad = read(a.segment_grads, segment * width + column);
    const Row result = Op::kReadsValues ? read(a.segment_results, segment * width + column) : grad;
#pragma unroll
    for (int i = 0; i < N; ++i) ops[i].grad = item(grad, i), ops[i].result = item(result, i);
  }

  // Loads this lane's live rows, kUnroll at a time, and calls `use(first, rows, x, y)` with functions of (u, i).
  template <class Use>
  INLINE void for_batches(const Piece& piece, Use use) {
    const int rows = active ? piece.live.size() : 0;
    const i64 start = piece.live.begin * width + column;
    const T* weights = nullptr;
    if (WEIGHTED && active) {
      const i64 head = piece.segment * a.heads + column / u32(a.width);
      weights = a.per_row + head * a.cut.max_length + (piece.live.begin - piece.whole.begin);
    }
#pragma unroll 1
    for (int first = worker.row; first < rows; first += kUnroll * worker.step) {
      Row x[kUnroll], y[kUnroll];
      Pack<T, 1> weight[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const int r = first + u * worker.step;
        x[u] = make_pack([](int) { return Op::blank(); }), y[u] = Row::zeros(), weight[u] = Pack<T, 1>::zeros();
        if (r >= rows) continue;
        if (Op::kReadsValues) x[u] = read(a.values, start + u64(u32(r)) * width);
        if (Op::kReadsGrads) y[u] = read(a.per_row, start + u64(u32(r)) * width);
        if (WEIGHTED) weight[u] = Pack<T, 1>::load<Access::kReadOnly>(weights + r);
      }
      use(first, rows, [&](int u, int i) { return item(x[u], i); },
          [&](int u, int i) { return WEIGHTED ? item(weight[u], 0) : item(y[u], i); });
    }
  }

  INLINE void add_rows(const Piece& piece) {
    for_batches(piece, [&](int, int, auto x, auto y) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        Number xs[kUnroll], ys[kUnroll];
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) xs[u] = x(u, i), ys[u] = y(u, i);
        ops[i].add(xs, ys);
      }
    });
  }

  // Gives each lane the summary of its team's part of the warp. The whole warp calls it.
  INLINE void merge_warp() {
#pragma unroll 1
    for (int distance = worker.group; distance < lesser(worker.team, kWarp); distance *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        Number other[2];
#pragma unroll
        for (int k = 0; k < Op::kState; ++k) other[k] = __shfl_xor_sync(kAllLanes, ops[i].state[k], distance);
        ops[i].merge(other);
      }
    }
  }

  // Then gives the first warp the summary of the block. The whole block calls it, with a barrier between calls.
  INLINE void merge_block() {
    __shared__ Number states[kThreads / kWarp][Op::kState > 1 ? 2 : 1][N][kWarp];
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int k = 0; k < Op::kState; ++k) states[warp_id()][k][i][lane_id()] = ops[i].state[k];
    }
    __syncthreads();
    if (warp_id() > 0) return;
#pragma unroll 1
    for (int warp = 1; warp < kThreads / kWarp; ++warp) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        Number other[2];
#pragma unroll
        for (int k = 0; k < Op::kState; ++k) other[k] = states[warp][k][i][lane_id()];
        ops[i].merge(other);
      }
    }
  }

  INLINE Number* partial(i64 chunk, int k) const { return a.partials + ((chunk * Op::kState + k) * width + column) * N; }

  INLINE void save(i64 chunk) const {
    if (!active || worker.row) return;
#pragma unroll
    for (int k = 0; k < Op::kState; ++k) {
      make_pack<Number>([&](int i) { return ops[i].state[k]; }).store(partial(chunk, k));
    }
  }

  INLINE void merge_saved(i64 chunk) {
    const Pack<Number, N> first = Pack<Number, N>::load(partial(chunk, 0));
    const Pack<Number, N> last = Op::kState == 2 ? Pack<Number, N>::load(partial(chunk, 1)) : first;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Number other[2] = {first.items[i], last.items[i]};
      ops[i].merge(other);
    }
  }

  INLINE void finish(const Piece& piece) {
#pragma unroll
    for (Op& op : ops) op.close(piece.whole.size(), a.mean);
    if constexpr (Op::kWritesRows) {
      T* out = a.out + (piece.live.begin * width + column) * N;
      for_batches(piece, [&](int first, int rows, auto x, auto y) {
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          const int r = first + u * worker.step;
          if (r >= rows) break;
          make_pack([&](int i) { return ops[i].value(x(u, i), y(u, i)); }).store(out + u64(u32(r)) * width * N);
        }
      });
    } else if (active && worker.row == 0) {
      make_pack([&](int i) { return ops[i].value(0, 0); }).store(a.out + (piece.segment * width + column) * N);
    }
  }
};

CUDA_KERNEL(reduce_pieces, Args, kThreads, BLOCKS) {
  const Worker worker(a);
  const Piece piece = worker.take_piece(a);
  const bool is_partial = Op::kState && worker.has_chunk;
  if (Op::kWritesRows) worker.clear(a, piece);
  if (is_partial && worker.slice == 0 && threadIdx.x == 0) a.owners[worker.unit] = piece.segment;
  if (is_partial && piece.segment < 0) return;
  Columns columns(a, worker);
  columns.open(piece.segment);
  if (Op::kState) columns.add_rows(piece), columns.merge_warp();
  if (is_partial) {
    columns.merge_block();
    columns.save(worker.unit);
  } else if (piece.segment >= 0) {
    columns.finish(piece);
  }
}

// Whether this round merges partial results into that of `chunk`.
INLINE bool leads(const Args& a, i64 chunk) {
  if (chunk >= a.cut.chunks || a.owners[chunk] < 0) return false;
  const Span slots = a.cut.slots(a.cut.of_chunk(chunk, a.owners[chunk]).whole);
  return ((chunk - slots.begin) & (a.stride * kFanIn - 1)) == 0 && (a.stride == 1 || slots.size() > a.stride);
}

// Merges a segment's partial results 0, stride, ... (kFanIn - 1) * stride into the first, and so on along the segment.
// Few chunks lead, so with wide rows or in a later round, a block looks at a window of them.
CUDA_KERNEL(merge_pieces, Args, kThreads, 8) {
  const Worker worker(a, blockIdx.x, 0);
  const i64 window = lesser<i64>(a.slices * a.stride, kWarp), first = worker.unit * window, reach = a.stride * kFanIn;
  u32 leaders = __ballot_sync(kAllLanes, lane_id() < window && leads(a, first + lane_id()));
  for (; leaders; leaders &= leaders - 1) {
    const i64 chunk = first + __ffs(leaders) - 1;
    const Piece piece = a.cut.of_chunk(chunk, a.owners[chunk]);
    const Span slots = a.cut.slots(piece.whole);
    Columns columns(a, worker);
    const i64 end = columns.active ? lesser(slots.end, chunk + reach) : 0;
#pragma unroll 4
    for (i64 at = chunk + worker.row * a.stride; at < end; at += worker.step * a.stride) columns.merge_saved(at);
    columns.merge_warp();
    columns.merge_block();
    if (Op::kWritesRows || slots.size() > reach) {
      columns.save(chunk);
    } else {
      columns.finish(piece);
    }
    __syncthreads();
  }
}

// Runs backwards, to start with the rows that `reduce_pieces` left in the cache.
CUDA_KERNEL(finish_pieces, Args, kThreads, BLOCKS) {
  const Worker worker(a, gridDim.x - 1 - blockIdx.x, 0);
  if (a.owners[worker.unit] < 0) return;
  const Piece piece = a.cut.of_chunk(worker.unit, a.owners[worker.unit]);
  Columns columns(a, worker);
  if (!columns.active) return;
  columns.open(piece.segment);
  columns.merge_saved(a.cut.slots(piece.whole).begin);
  columns.finish(piece);
}
