// Deals the pieces of split_segments.h to CPU threads.
#pragma once

#include <cstring>

#include "common/cpu.h"
#include "jagged/split_segments.h"

// Calls `visit(piece, chunk)` for each worker; `chunk` is -1 for a segment's. If there is an `out`, with `row_bytes` a
// row, its rows that no piece covers are zeroed. Returns false, having done nothing, if the offsets are bad.
template <class Visit>
inline bool for_pieces(const Cut& cut, Fault* fault, int threads, void* out, i64 row_bytes, Visit visit) {
  cut.offsets.check(fault, 0, 1);
  if (fault->head) return false;
  const auto zero = [&](Span rows) {
    if (out && rows.size()) std::memset(static_cast<u8*>(out) + rows.begin * row_bytes, 0, rows.size() * row_bytes);
  };
  const i64 segments = cut.offsets.segments, batch = clamp(segments / (8 * threads), 1, 64);
  parallel_for(threads, cut.chunks + ceil_div(segments, batch), [&](i64 task) {
    if (task < cut.chunks) {
      const Piece piece = cut.of_chunk(task, first_true(0ll, segments, [&](i64 s) { return cut.reaches(s, task); }));
      zero(piece.dead), zero(cut.before_all(task)), zero(cut.after_all(task));
      visit(piece, task);
      return;
    }
    const i64 first = (task - cut.chunks) * batch;
    for (i64 segment = first; segment < first + batch; ++segment) {
      const Piece piece = cut.of_segment(segment);
      zero(piece.dead);
      if (piece.segment >= 0) visit(piece, -1);
    }
  });
  return true;
}

// Calls `visit(piece, slots)` for each long segment, with its first piece.
template <class Visit>
inline void for_long_segments(const Cut& cut, const i64* owners, int threads, Visit visit) {
  parallel_for(threads, cut.chunks, [&](i64 chunk) {
    if (owners[chunk] < 0) return;
    const Piece piece = cut.of_chunk(chunk, owners[chunk]);
    if (const Span slots = cut.slots(piece.whole); slots.begin == chunk) visit(piece, slots);
  });
}
