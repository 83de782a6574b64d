// Lists the pieces for the Triton products, which thus never read the offsets.
//
// With n = chunks + segments workers, `owners` is [3, n]: each worker's segment or -1, its first row, and its number of
// rows. If there is an `out`, its rows that no piece covers are zeroed.
#include "jagged/workers.cuh"

CUDA_KERNEL(list_pieces, Args, kThreads, 8) {
  const Worker worker(a);
  const Piece piece = worker.take_piece(a);
  if (a.out) worker.clear(a, piece);
  const i64 count = a.cut.chunks + a.cut.offsets.segments;
  const i64 at = worker.has_chunk ? worker.unit : a.cut.chunks + worker.segment(a);
  if (worker.slice || worker.lane || worker.row || at >= count) return;
  a.owners[at] = piece.segment;
  a.owners[count + at] = piece.live.begin;
  a.owners[2 * count + at] = piece.live.size();
}
