// A stable counting sort of ids by rank (a multisplit). The output lists ids by rank, then by bag, in their old order.
// The input is cut into tiles: one pass routes the ids and counts each tile's share of each rank, a scan of the counts
// gives each share its place, and a second pass moves the ids there.
//
// Ids that lie past the last bag go to an extra rank, `world`, which leaves them where they were.
#pragma once

#include "jagged/offsets.h"

// opspack/sparse/faults.py words them.
enum BucketizeFault { kBadLength, kTooManyIds, kBadBlockSize, kBadBlockCount, kBadBatchSize, kBatchMismatch };

#if ID_BYTES == 4
using ID = i32;
using Unsigned = u32;
#else
using ID = i64;
using Unsigned = u64;
#endif

// Most ids fit 32 bits, where division takes a fraction of the time.
INLINE Unsigned divide(Unsigned x, Unsigned y) { return u64(x | y) >> 32 ? x / y : u32(x) / u32(y); }

struct Route {
  u32 rank;
  ID id;
};

// How one feature's ids are dealt out. Ids count as unsigned.
struct Rule {
  Unsigned block_size, blocks, blocks_per_rank;
  i64 first_boundary;
  bool keeps_ids;
};

struct Args {
  LENGTH* new_lengths;  // [world, bags], zeroed.
  ID* new_ids;
  WORD* new_weights;
  ID* new_positions;
  ID* places;
  u32* ranks;  // This and the next two have an entry for each id, from the first pass to the second.
  ID* routed;
  ID* positions;
  u64* counts;  // [world + 1, tiles]
  u64* places_of_shares;
  const LENGTH* lengths;
  const i64* offsets;
  const ID* ids;
  const WORD* weights;
  const i64* batch_offsets;  // Null if all features have one batch size.
  const u8* keeps_ids;
  Ints block_sizes, block_counts, boundaries;
  i64 keeps_all_ids, count, bags, features, batch, world, weight_words, tile, tiles;
  Fault* fault;
  i64 code;

  INLINE i64 feature_of(i64 bag) const {
    if (batch_offsets == nullptr) return bag / batch;
    return first_true(0ll, features - 1, [&](i64 f) { return batch_offsets[f + 1] > bag; });
  }

  INLINE bool deals_evenly(i64 blocks) const { return blocks > 0 && blocks < (1ll << 31) && blocks % world == 0; }

  INLINE Rule rule(i64 feature) const {
    const Unsigned size = lesser<u64>(greater(block_sizes[feature], 0ll), Unsigned(-1));
    Rule rule = {size, Unsigned(world), 1, feature * (world + 1), keeps_all_ids || (keeps_ids && keeps_ids[feature])};
    if (block_counts.bytes && deals_evenly(block_counts[feature])) {
      rule.blocks = block_counts[feature];
      rule.blocks_per_rank = u32(rule.blocks) / u32(world);
    }
    return rule;
  }

  INLINE Route route(const Rule& rule, ID id) const {
    Route route = boundaries.bytes ? between_boundaries(rule, id) : in_blocks(rule, id);
    if (rule.keeps_ids) route.id = id;
    return route;
  }

  INLINE Route in_blocks(const Rule& rule, Unsigned id) const {
    const Unsigned block = rule.block_size ? divide(id, rule.block_size) : rule.blocks;
    const bool inside = block < rule.blocks;
    const Unsigned turn = inside ? 0 : divide(id, rule.blocks);
    const u32 own_block = inside ? block : id - turn * rule.blocks;
    const u32 rank = rule.blocks_per_rank == 1 ? own_block : own_block / u32(rule.blocks_per_rank);
    return {rank, ID(inside ? id - rank * rule.blocks_per_rank * rule.block_size : turn)};
  }

  // With a block size of 0 the ids are hashes: the remainder by the number of blocks chooses the block.
  INLINE Route between_boundaries(const Rule& rule, Unsigned id) const {
    const auto boundary = [&](i64 k) { return u64(boundaries[rule.first_boundary + k]); };
    const u64 key = rule.block_size ? id : id % rule.blocks * (boundary(world) / rule.blocks);
    const i64 above = first_true(0ll, world + 1, [&](i64 k) { return boundary(k) > key; });
    const bool inside = above > 0 && above <= world;
    const u32 rank = inside ? above - 1 : key % world;
    if (rule.block_size == 0) return {rank, ID(id / rule.blocks)};
    return {rank, ID(inside ? id - boundary(rank) : id / Unsigned(world))};
  }

  INLINE void move_weights(i64 from, i64 to) const {
    for (i64 w = 0; w < weight_words; ++w) new_weights[to * weight_words + w] = weights[from * weight_words + w];
  }

  // Checks the bags and the features first, first + step, ...
  INLINE void check(i64 first, i64 step) const {
    for (i64 bag = first; bag < bags; bag += step) {
      if (lengths[bag] < 0) report(fault, code + kBadLength, bag, lengths[bag]);
    }
    for (i64 f = first; f < features; f += step) {
      if (block_sizes[f] < 0) report(fault, code + kBadBlockSize, f, block_sizes[f]);
      if (block_counts.bytes && !deals_evenly(block_counts[f])) {
        report(fault, code + kBadBlockCount, f, block_counts[f]);
      }
      if (batch_offsets && batch_offsets[f + 1] < batch_offsets[f]) {
        report(fault, code + kBadBatchSize, f, batch_offsets[f + 1] - batch_offsets[f]);
      }
    }
    if (first > 0) return;
    if (offsets[bags] > count) report(fault, code + kTooManyIds, count, offsets[bags]);
    if (batch_offsets && batch_offsets[features] != bags) {
      report(fault, code + kBatchMismatch, bags, batch_offsets[features]);
    }
  }
};
