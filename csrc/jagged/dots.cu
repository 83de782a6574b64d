// A sampled dense-dense product (SDDMM):
// out[segment, head, position] = values[row, head] . segment_grads[segment, head], for live rows. A slice is a head.
// If every segment must fit in a chunk, this zeroes the other positions. Otherwise the launcher has.
#include "jagged/workers.cuh"

constexpr int kUnroll = UNROLL;

CUDA_KERNEL(dot_rows, Args, kThreads, BLOCKS) {
  const Worker worker(a);
  const Piece piece = worker.take_piece(a);
  const int rows = piece.live.size(), most_rows = warp_max(rows);
  const u32 width = a.heads * a.width;
  const i64 head = piece.segment * a.heads + worker.slice, start = piece.live.begin * width + worker.slice * a.width;
  T* out = a.out + head * a.cut.max_length + (piece.live.begin - piece.whole.begin);
  if (a.cut.max_length <= a.cut.chunk_rows() && piece.segment >= 0) {
    const int first = rows + (lane_id() & (worker.team - 1));
#pragma unroll 1
    for (int r = first; r < a.cut.max_length; r += worker.team) Pack<T, 1>::zeros().store(out + r);
  }
#pragma unroll 1
  for (int done = 0; done < most_rows; done += kUnroll * worker.step) {
    const int first = done + worker.row;
    Number sums[kUnroll] = {};
#pragma unroll 1
    for (u32 column = worker.lane; column < u32(a.width) && first < rows; column += worker.group) {
      const Row grad = read(a.segment_grads, head * a.width + column);
      Row x[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const int r = first + u * worker.step;
        x[u] = r < rows ? read(a.values, start + u64(u32(r)) * width + column) : Row::zeros();
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[u] += item(x[u], i) * item(grad, i);
      }
    }
#pragma unroll 1
    for (int distance = 1; distance < worker.group; distance *= 2) {
#pragma unroll
      for (Number& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int r = first + u * worker.step;
      if (worker.lane == 0 && r < rows) make_pack<T, 1>([&](int) { return sums[u]; }).store(out + r);
    }
  }
}
