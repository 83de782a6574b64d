// Cuts runs of any sizes into pieces of at most `tile` items, a task each, with no list of the tasks.
//
// Run n starts at task `before(n) / tile + n`, where `before(n)` counts the items of the earlier runs. So each run has
// at least one task, its last may get nothing, and there are `items / tile + runs` in all.
//
// A Team does a task: `Thread` on the CPU, and `Block` of pieces.cuh on CUDA.
#pragma once

#include "common/base.h"

struct Thread {
  static constexpr int kSize = 1;

  static INLINE int member() { return 0; }
  template <class Predicate>
  static INLINE i64 search(i64 low, i64 high, Predicate holds) {
    return first_true(low, high, holds);
  }
};

struct Piece {
  i64 run;
  i64 begin;  // Within the run. It is not negative, even if `before` decreases.
};

template <class Team, class Before>
INLINE Piece piece_of(i64 task, i64 runs, u64 tile, Before before) {
  const auto first_task = [&](i64 n) { return i64(u64(before(n)) / tile) + n; };
  const i64 run = Team::search(1, runs, [&](i64 n) { return first_task(n) > task; }) - 1;
  return {run, (task - first_task(run)) * i64(tile)};
}
