// Load balancing by row splitting: cuts segments into pieces of bounded size, with no pass over the offsets beforehand.
//
// A segment's first `max_length` rows are live and the rest are dead. The rows also lie on a fixed grid of chunks. There
// is a worker for each segment and one for each chunk:
//
// - The segment's worker takes its live rows if they fit in a chunk, and its dead rows if the whole segment does.
// - Otherwise the segment holds the first row of one or more chunks, and the workers of those chunks share it. The first
//   of them also takes the rows before its chunk.
//
// So a worker gets under two chunks of rows, and a long segment's partial results lie in consecutive slots, one a chunk.
#pragma once

#include "jagged/offsets.h"

struct Piece {
  i64 segment = -1;  // -1 if the worker has no result to give. An empty segment has one.
  Span whole = {};   // All live rows of the segment.
  Span live = {}, dead = {};
};

struct Cut {
  Offsets offsets;
  i64 max_length;
  i64 shift;   // A chunk has 2^shift rows.
  i64 chunks;  // Enough to cover the rows; or 0, if their workers would have nothing to do.

  INLINE i64 chunk_rows() const { return 1ll << shift; }
  INLINE Span live_rows(Span span) const { return {span.begin, span.begin + lesser(span.size(), max_length)}; }

  // For a search: whether `segment` ends after the first row of `chunk`.
  INLINE bool reaches(i64 segment, i64 chunk) const { return offsets[segment + 1] > chunk << shift; }

  // The chunks that share these live rows.
  INLINE Span slots(Span whole) const {
    return {(whole.begin + chunk_rows() - 1) >> shift, ((whole.end - 1) >> shift) + 1};
  }

  INLINE Piece of_segment(i64 segment) const {
    if (segment >= offsets.segments) return {};
    const Span span = offsets.span(segment), whole = live_rows(span);
    if (whole.size() > chunk_rows()) return {};
    return {segment, whole, whole, {whole.end, span.size() > chunk_rows() ? 0 : span.end}};
  }

  // `segment` is the first that reaches the chunk.
  INLINE Piece of_chunk(i64 chunk, i64 segment) const {
    if (segment >= offsets.segments) return {};
    const Span span = offsets.span(segment), whole = live_rows(span);
    const i64 first = chunk << shift;
    if (first < span.begin || span.size() <= chunk_rows()) return {};
    const i64 begin = first - span.begin < chunk_rows() ? span.begin : first;
    const i64 end = lesser(span.end, first + chunk_rows());
    const Span dead = {greater(begin, whole.end), end};
    if (whole.size() <= chunk_rows() || first >= whole.end) return {-1, {}, {}, dead};
    return {segment, whole, {begin, lesser(end, whole.end)}, dead};
  }

  // The rows of a chunk that lie before the first segment, and those after the last.
  INLINE Span before_all(i64 chunk) const { return {chunk << shift, lesser((chunk + 1) << shift, offsets[0])}; }
  INLINE Span after_all(i64 chunk) const {
    return {greater(chunk << shift, offsets[offsets.segments]), lesser((chunk + 1) << shift, offsets.limit)};
  }
};
