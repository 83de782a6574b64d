// The steps around the one sort of `jagged_unique_indices`.
//
// The ids form runs, one for each table, and an id's key is its distance from the least of its run, plus the run's
// base. `measure_runs` finds the runs' extremes, from which the launcher makes the bases. `make_keys` writes the keys,
// and `spread_keys` turns the distinct ones back into ids, and deals them out to the bags.
//
// A task is a piece of a run: of its ids, of its distinct keys, and of its bags.
#pragma once

#include "sparse/pieces.h"

constexpr int kTile = 4096, kBatch = 8;

// Each only ever rises, from the least i64. So `least` is kept with its bits flipped.
struct Extremes {
  i64 flipped_least, greatest;
};

constexpr i64 kLeast = -0x7fffffffffffffffll - 1;

struct UniqueArgs {
  const INDEX* ids;
  const i64* offsets;  // From 0 to `count`, and `edges` from 0 to the features. Bad ones may decrease.
  const i64* edges;
  i64 count, bags, batch;
  i64 runs, tasks;
  Extremes* extremes;
  const i64* bases;  // Of each run, and then their end.
  KEY* keys;         // Of each id, or for `spread_keys` the distinct ones in order.
  i64 distinct;
  INDEX* unique;
  OFFSET* lengths;
  OFFSET* new_offsets;

  // Beside the tables, two runs at each end hold the ids outside all bags, and those of features outside all tables.
  INLINE i64 first_bag(i64 run) const { return run < 2 ? 0 : run < runs - 1 ? edges[run - 2] * batch : bags; }
  INLINE i64 first_id(i64 run) const { return run == 0 ? 0 : run < runs ? offsets[first_bag(run)] : count; }

  template <class Team>
  INLINE Piece piece(i64 task) const {
    return piece_of<Team>(task, runs, kTile, [&](i64 run) { return first_id(run) + first_bag(run); });
  }

  // Calls `visit(i)` for each i of [first, end) that lies in the piece and falls to this member of the team.
  template <class Team, class Visit>
  static INLINE void for_each(Piece piece, i64 first, i64 end, Visit visit) {
    const i64 begin = first + piece.begin;
    const int size = greater(lesser<i64>(end - begin, kTile), 0ll);
#pragma unroll 4
    for (int i = Team::member(); i < size; i += Team::kSize) visit(begin + i);
  }

  // Writes `from[i] + by`, modulo 2^64, to the same entries of `to`. A few loads are under way at a time.
  template <class Team, class To, class From>
  static INLINE void add(Piece piece, i64 first, i64 end, To* to, const From* from, u64 by) {
    const i64 begin = first + piece.begin;
    const int size = greater(lesser<i64>(end - begin, kTile), 0ll);
    for (int i = Team::member(); i < size; i += kBatch * Team::kSize) {
      From own[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) own[k] = from[begin + lesser(i + k * Team::kSize, size - 1)];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (i + k * Team::kSize < size) to[begin + i + k * Team::kSize] = To(u64(own[k]) + by);
      }
    }
  }

  // What turns an id of the run into its key, modulo 2^64.
  INLINE u64 shift(i64 run) const { return u64(bases[run]) - u64(~extremes[run].flipped_least); }

  // Of this member's ids.
  template <class Team>
  INLINE Extremes measure(Piece p) const {
    Extremes own{kLeast, kLeast};
    for_each<Team>(p, first_id(p.run), first_id(p.run + 1), [&](i64 i) {
      own = {greater<i64>(own.flipped_least, ~i64(ids[i])), greater<i64>(own.greatest, ids[i])};
    });
    return own;
  }

  template <class Team>
  INLINE void make_keys(Piece p) const {
    add<Team>(p, first_id(p.run), first_id(p.run + 1), keys, ids, shift(p.run));
  }

  template <class Team>
  INLINE void spread_keys(Piece p) const {
    const auto start = [&](i64 base) { return Team::search(0, distinct, [&](i64 i) { return keys[i] >= base; }); };
    const i64 first = start(bases[p.run]), end = start(bases[p.run + 1]);
    add<Team>(p, first, end, unique, keys, -shift(p.run));

    const i64 own_bags = first_bag(p.run), end_bag = first_bag(p.run + 1), places = greater(end_bag - own_bags, 1ll);
    const i64 each = (end - first) / places, longer = end - first - each * places;
    for_each<Team>(p, own_bags, end_bag, [&](i64 bag) {
      const i64 place = bag - own_bags;
      lengths[bag] = each + (place < longer);
      new_offsets[bag] = first + place * each + lesser(place, longer);
    });
    if (p.run == runs - 1 && p.begin == 0 && Team::member() == 0) new_offsets[bags] = first;
  }
};
