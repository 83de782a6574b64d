// Maps say where each row of an output comes from. The kernels in rows.* and sources.* take one as the macro MAP.
//
//   segments(), bound(s)   the output's segments; segment s holds the rows [bound(s), bound(s + 1))
//   source(s, position)    where that row of segment s comes from, as a run of at least one row
//   check(fault, i, step)  checks a share of the offsets
//   kRegular               all segments are bound(1) rows long, so finding a row's segment needs no search
#pragma once

#include "jagged/offsets.h"

// `count` output rows come from consecutive rows that start at `source`, or from nowhere if that is -1.
struct Run {
  i64 source, count;
  i64 pick = -1;  // For `Unpick`: the pick that `source` lies in, if others follow it.
};

INLINE Run run_within(Span span, i64 position) {
  if (position < 0) return {-1, -position};
  if (position >= span.size()) return {-1, kEndless};
  return {span.begin + position, span.size() - position};
}

// The first segment in [low, high) that ends after `row`, or `high`.
template <class Map>
INLINE i64 find_segment(const Map& map, i64 row, i64 low, i64 high) {
  if constexpr (Map::kRegular) return row / map.bound(1);
  return first_true(low, high, [&](i64 s) { return map.bound(s + 1) > row; });
}

// The run that starts at `row`, given what `find_segment` found. It is at least one row long.
template <class Map>
INLINE Run locate(const Map& map, i64 segment, i64 row) {
  if (segment >= map.segments()) return {-1, kEndless};
  const i64 begin = map.bound(segment), end = map.bound(segment + 1);
  if (row < begin || row >= end) return {-1, greater(begin - row, 1ll)};
  Run run = map.source(segment, row - begin);
  run.count = lesser(run.count, end - row);
  return run;
}

struct Nesting {
  struct Level {
    Offsets offsets;
    i64 max_length;
  } levels[LEVELS];  // Outermost first.

  INLINE void check(Fault* fault, i64 first, i64 step) const {
#pragma unroll
    for (int k = 0; k < LEVELS; ++k) levels[k].offsets.check(fault, first, step);
  }
};

// Jagged to padded.
struct Pad : Nesting {
  static constexpr bool kRegular = true;

  INLINE i64 segments() const { return kEndless; }
  INLINE i64 bound(i64 s) const { return s * levels[LEVELS - 1].max_length; }
  INLINE Run source(i64 s, i64 position) const {
    i64 positions[LEVELS];
    positions[LEVELS - 1] = position;
#pragma unroll
    for (int k = LEVELS - 2; k >= 0; --k) {
      positions[k] = s % levels[k].max_length;
      s /= levels[k].max_length;
    }
    Run run = {s, 1};
#pragma unroll
    for (int k = 0; k < LEVELS; ++k) {
      if (run.source >= 0) run = run_within(levels[k].offsets.span(run.source), positions[k]);
    }
    return run;
  }
};

// Padded to jagged.
struct Unpad : Nesting {
  static constexpr bool kRegular = false;

  INLINE i64 segments() const { return levels[LEVELS - 1].offsets.segments; }
  INLINE i64 bound(i64 s) const { return levels[LEVELS - 1].offsets[s]; }
  INLINE Run source(i64 s, i64 position) const {
    const i64 innermost = levels[LEVELS - 1].max_length;
    if (position >= innermost) return {-1, kEndless};
    i64 slot = position, stride = innermost;
#pragma unroll
    for (int k = LEVELS - 2; k >= 0; --k) {
      const Offsets& outer = levels[k].offsets;
      const i64 parent = first_true(0ll, outer.segments, [&](i64 p) { return outer[p + 1] > s; });
      const i64 child = s - outer[parent];
      if (parent == outer.segments || child < 0 || child >= levels[k].max_length) return {-1, kEndless};
      slot += child * stride;
      stride *= levels[k].max_length;
      s = parent;
    }
    return {s * stride + slot, innermost - position};
  }
};

// The segments of an output whose offsets a scan made, so that only their end can be wrong: past a size hint.
struct Scanned {
  static constexpr bool kRegular = false;
  Offsets target;

  INLINE i64 segments() const { return target.segments; }
  INLINE i64 bound(i64 s) const { return target[s]; }
  INLINE void check(Fault* fault, i64 first, i64) const {
    if (first == 0) target.check(fault, target.segments, 1);
  }
};

// The segmented copy. Output segment s is source segment picks[s], less its first sign * shifts[s] rows.
struct Pick : Scanned {
  Offsets from;
  Ints picks, shifts;
  i64 sign;  // 0 without shifts.

  INLINE Run source(i64 s, i64 position) const {
    const i64 pick = picks[s];
    if (pick < 0 || pick >= from.segments) return {-1, kEndless};
    return run_within(from.span(pick), position + sign * clamp(shifts[s], 0, kEndless));
  }
};

// The transpose of `Pick`. Output segment s is the sum of the source segments heads[s], nexts[heads[s]], ... up to -1.
struct Unpick : Scanned {
  Offsets from;
  const i64 *heads, *nexts;

  INLINE Run source(i64 s, i64 position) const {
    const i64 pick = heads[s];
    if (pick < 0) return {-1, kEndless};
    Run run = run_within(from.span(pick), position);
    if (run.source >= 0 && nexts[pick] >= 0) run.pick = pick;
    return run;
  }
};

struct Pair {
  static constexpr bool kRegular = false;
  Offsets left, right;

  INLINE i64 segments() const { return left.segments; }
  INLINE void check(Fault* fault, i64 first, i64 step) const {
    left.check(fault, first, step);
    right.check(fault, first, step);
  }
};

// Each left segment, then the right one. The rows of the right tensor are numbered after those of the left.
struct Concat : Pair {
  INLINE i64 bound(i64 s) const { return left[s] + right[s]; }
  INLINE Run source(i64 s, i64 position) const {
    const Span head = left.span(s), tail = right.span(s);
    if (position < head.size()) return run_within(head, position);
    return run_within({left.limit + tail.begin, left.limit + tail.end}, position - head.size());
  }
};

// One side of what `Concat` made.
struct Split : Pair {
  i64 is_right;

  INLINE i64 bound(i64 s) const { return is_right ? right[s] : left[s]; }
  INLINE Run source(i64 s, i64 position) const { return {left[s + is_right] + right[s] + position, kEndless}; }
};

// A row's "source" is its position in its segment. The offsets hold starts only: the last segment ends at the limit.
struct Positions {
  static constexpr bool kRegular = false;
  Offsets starts;

  INLINE i64 segments() const { return starts.segments; }
  INLINE i64 bound(i64 s) const { return s < starts.segments ? starts[s] : starts.limit; }
  INLINE Run source(i64, i64 position) const { return {position, kEndless}; }
  INLINE void check(Fault* fault, i64 first, i64 step) const {
    starts.check_up_to(starts.segments - 1, fault, first, step);
  }
};

// Row i's "source" is offset i, clamped.
struct Clamped {
  static constexpr bool kRegular = true;
  Offsets offsets;

  INLINE i64 segments() const { return kEndless; }
  INLINE i64 bound(i64 s) const { return s; }
  INLINE Run source(i64 s, i64) const { return {offsets[s], 1}; }
  INLINE void check(Fault* fault, i64 first, i64 step) const { offsets.check(fault, first, step); }
};
