// Sorts the lookups of each table by row: a stable radix sort over only the bits that the table needs.
//
// A large batch is cut into tiles that each lie in one table. After `tbe_sort_plan`, `tbe_sort_keys` writes the entries
// and counts their first digit; then `tbe_sort_move` and `tbe_sort_count` take turns. No block waits for another: a block
// finds its places by adding up the counts of the other tiles, which are also summed by bundle to keep that short.
// A small batch takes one launch of `tbe_sort_small`, with a block per table.
// Macros: INDEX and OFFSET (types); POOLED, MEAN, WEIGHTED and PADDED (0 or 1); UNIT (see sorted.h);
// SOURCED (0 or 1), whether the sources are given. SMALL picks the kernels to compile.
#define SCALED (MEAN || WEIGHTED)
#include "tbe/sort_tile.cuh"

// A table's place among the entries, before padding and bad ids are dropped.
struct alignas(16) Extent {
  u32 table, rows, start, size;
};

struct SortArgs {
  Layout layout;
  Lookups<INDEX, OFFSET> lookups;
  Sorted sorted;
  Buffer spare;
  Extent* table_extents;  // Of each table.
  Extent* extents;        // Of each block's table.
  TileBins* tile_counts;  // [block][thread]
  Bins* bundle_counts;    // [bundle][thread] for this pass; zeroed beforehand.
  i64 bundle_bits;        // log2 of the tiles in a bundle.
  i64 pass_number;
#if SOURCED
  const u32* sources;
#endif
};

// A table's entries go back and forth between two buffers, and end in `sorted`.
INLINE Buffer input_of(const SortArgs& a, const Extent& extent, int pass) {
  const bool spare = (Digits(extent.rows).passes - pass) % 2;
  return (spare ? a.spare : Buffer{a.sorted.entries, a.sorted.scales}).from(extent.start);
}

// Calls `visit(extent)` for each table, in one of the block's threads. The whole block calls it.
template <class Visit>
INLINE void for_each_extent(const SortArgs& a, Visit visit) {
  u64 taken = 0;
  for (u32 base = 0; base < a.layout.table_count; base += kThreads) {
    const u32 number = base + threadIdx.x;
    const Table table = number < a.layout.table_count ? a.layout.tables[number] : Table{};
    u64 size = 0, added;
    for (int i = table.first_feature; i < table.end_feature; ++i)
      size += a.lookups.feature(a.layout.by_table[i]).size();
    // Only bad offsets make the sizes add up to more than there are lookups.
    const u64 start = taken + block_prefix_sum<kThreads>(size, added), limit = a.lookups.count;
    const Extent extent{number, table.rows, u32(lesser(start, limit)),
                        u32(lesser(start + size, limit) - lesser(start, limit))};
    if (number < a.layout.table_count) visit(extent);
    taken += added;
  }
}

// Finds the bag of each of a warp's lookups `part`, which lie in one feature.
struct SampleFinder {
  const OFFSET* offsets;
  u32 batch;
  Range part;
  u32 begin;   // Of the feature.
  u32 length;  // Of each bag, while they seem equal, which is common and spares the search. Else 0.
  u32 low = 0, high = 0;

  INLINE SampleFinder(const SortArgs& a, int feature, Range lookups, Range part)
      : offsets(a.lookups.offsets + feature * a.lookups.batch), batch(u32(a.lookups.batch)), part(part) {
    begin = lookups.begin, length = lookups.size() % batch ? 0 : lookups.size() / batch;
    if (POOLED && length == 0) narrow();
  }

  // The low word of a good offset is all of it.
  INLINE u32 start(u32 sample) const { return __ldg(reinterpret_cast<const u32*>(advanced(offsets, sample, 1))); }

  INLINE void narrow() {
    low = warp_first_true(0, batch - 1, [&](u32 s) { return start(s + 1) > part.begin; });
    high = warp_first_true(low, batch - 1, [&](u32 s) { return start(s + 1) >= part.end; });
  }

  // The whole warp calls it.
  template <int N>
  INLINE void find(const u32* positions, u32* samples) {
    if (length > 0) {
      bool right = true;
#pragma unroll
      for (int k = 0; k < N; ++k) {
        samples[k] = (positions[k] - begin) / length;
        right &= (start(samples[k]) <= positions[k]) & (positions[k] < start(samples[k] + 1));
      }
      if (__all_sync(kAllLanes, right)) return;
      length = 0;
      narrow();
    }
#pragma unroll
    for (int k = 0; k < N; ++k) samples[k] = low;
    for (u32 left = high - low + 1; left > 1; left -= left / 2) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (start(samples[k] + left / 2) <= positions[k]) samples[k] += left / 2;
      }
    }
  }
};

// Writes the entries of `part` of a feature's `lookups`, and passes each row to `tally`. A warp calls it.
template <class Tally>
INLINE void write_entries(const SortArgs& a, int feature, u32 rows, Range lookups, Range part, Buffer target,
                          Tally tally) {
  constexpr int kAtOnce = 4;
  SampleFinder finder(a, feature, lookups, part);
  const OFFSET* offsets = finder.offsets;
  for (u32 base = part.begin; base < part.end; base += kAtOnce * kWarp) {
    const u32 first = base + lane_id();
    i64 ids[kAtOnce];
    u32 positions[kAtOnce], samples[kAtOnce] = {};
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      positions[k] = lesser(first + k * kWarp, part.end - 1);
      ids[k] = __ldcs(a.lookups.ids + positions[k]);
    }
    if (POOLED) finder.find<kAtOnce>(positions, samples);
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * kWarp >= part.end) break;
      const u32 row = trained_row<PADDED>(a.layout, feature, rows, ids[k]), at = positions[k] - part.begin;
#if SOURCED
      target.entries[at] = {row, __ldg(a.sources + positions[k])};
#else
      target.entries[at] = {row, source_of<POOLED, UNIT>(a.layout, feature, samples[k], positions[k])};
#endif
      if (row != kNoRow) tally(row);
      if (SCALED) {
        const float factor =
            MEAN ? 1.0f / float(greater<OFFSET>(offsets[samples[k] + 1] - offsets[samples[k]], 1)) : 1.0f;
        target.scales[at] = WEIGHTED ? a.lookups.weights[positions[k]] * factor : factor;
      }
    }
  }
}

// Writes the entries `wanted` of a table, counted from its start. The warps of the block split them.
template <class Tally>
INLINE void write_table(const SortArgs& a, const Extent& extent, Range wanted, Tally tally) {
  const u32 each = ceil_div<u32>(wanted.size(), kThreads) * kWarp;
  const u32 begin = lesser(wanted.begin + warp_id() * each, wanted.end), end = lesser(begin + each, wanted.end);
  const Table table = a.layout.tables[extent.table];
  u32 before = 0;
  for (int i = table.first_feature; i < table.end_feature && before < end; ++i) {
    const int feature = a.layout.by_table[i];
    const Range lookups = a.lookups.feature(feature);
    const u32 from = greater(begin, before), to = lesser(end, before + lookups.size());
    if (from < to) {
      const Range part{lookups.begin + (from - before), lookups.begin + (to - before)};
      write_entries(a, feature, extent.rows, lookups, part, input_of(a, extent, 0).from(from), tally);
    }
    before += lookups.size();
  }
}

#if SMALL

CUDA_KERNEL(tbe_sort_small, SortArgs, kThreads, 2) {
  __shared__ Extent found;
  for_each_extent(a, [&](const Extent& e) {
    if (e.table == blockIdx.x) found = e;
  });
  __syncthreads();
  const Extent extent = found;
  const Digits digits(extent.rows);
  write_table(a, extent, {0, extent.size}, [](u32) {});
  u32 count = extent.size;
  for (int pass = 0; pass < digits.passes; ++pass) {
    __syncthreads();
    const Buffer source = input_of(a, extent, pass), target = input_of(a, extent, pass + 1);
    const bool one_tile = count <= kTile;
    u32 kept = 0, counted;
    Bins next;
    if (!one_tile) next = count_entries(source.entries, count, digits, pass).prefix(counted);
    for (u32 done = 0; done < count; done += kTile) {
      if (done > 0) __syncthreads();
      kept += move_tile(source.from(done), lesser(kTile, count - done), target, digits, pass,
                        [&](Bins counts, Bins starts) {
                          const Bins places = one_tile ? starts : next;
                          next += counts;
                          return places;
                        });
    }
    count = kept;
  }
  if (threadIdx.x == 0) a.sorted.segments[extent.table] = {extent.start, count};
}

#else

// Table t has the blocks from start / kTile + t on, which leaves room for all of its tiles without a prefix sum.
// Bundles are numbered from blocks in the same way.
INLINE u32 first_block(const Extent& extent) { return extent.start / kTile + extent.table; }

// This block's tile.
struct Tile {
  Extent extent;
  Digits digits;
  u32 number, tiles, start, count;

  INLINE Tile(const SortArgs& a, const Extent& extent) : extent(extent), digits(extent.rows) {
    const u32 size = a.pass_number == 0 ? extent.size : a.sorted.segments[extent.table].count;
    number = blockIdx.x - first_block(extent);
    tiles = extent.size == 0 || a.pass_number >= digits.passes ? 0 : ceil_div(size, kTile);
    start = number * kTile;
    count = number < tiles ? lesser(kTile, size - start) : 0;
  }

  INLINE Bins& bundle(const SortArgs& a, u32 which) const {
    return a.bundle_counts[u64((first_block(extent) >> a.bundle_bits) + extent.table + which) * kThreads + threadIdx.x];
  }
  INLINE TileBins& counts(const SortArgs& a, u32 tile) const {
    return a.tile_counts[u64(first_block(extent) + tile) * kThreads + threadIdx.x];
  }

  INLINE void publish(const SortArgs& a, const Bins& own) const {
    if (!digits.has_thread()) return;
    counts(a, number) = TileBins::of(own);
    u64* pairs = reinterpret_cast<u64*>(&bundle(a, number >> a.bundle_bits));
    atomicAdd(pairs, own.at[0] | u64(own.at[1]) << 32);
    atomicAdd(pairs + 1, own.at[2] | u64(own.at[3]) << 32);
  }
};

// The first block places the tables. Each other one clears a bundle of a pass.
CUDA_KERNEL(tbe_sort_plan, SortArgs, kThreads, 6) {
  if (blockIdx.x > 0) {
    a.bundle_counts[u64(blockIdx.x - 1) * kThreads + threadIdx.x] = Bins{};
    return;
  }
  for_each_extent(a, [&](const Extent& extent) {
    a.table_extents[extent.table] = extent;
    a.sorted.segments[extent.table] = {extent.start, 0};
  });
}

CUDA_KERNEL(tbe_sort_keys, SortArgs, kThreads, 5) {
  const auto starts_later = [&](i64 table) { return first_block(a.table_extents[table]) > blockIdx.x; };
  const Tile tile(a, a.table_extents[warp_first_true(1, a.layout.table_count, starts_later) - 1]);
  if (threadIdx.x == 0) a.extents[blockIdx.x] = tile.extent;
  if (tile.count == 0) return;
  tile.publish(a, count_digits([&](auto add) {
    write_table(a, tile.extent, {tile.start, tile.start + tile.count}, [&](u32 row) { add(tile.digits.of(row, 0)); });
  }));
}

CUDA_KERNEL(tbe_sort_count, SortArgs, kThreads, 6) {
  const Tile tile(a, a.extents[blockIdx.x]);
  if (tile.count == 0) return;
  tile.publish(a,
               count_entries(input_of(a, tile.extent, a.pass_number).entries + tile.start, tile.count, tile.digits, a.pass_number));
}

CUDA_KERNEL(tbe_sort_move, SortArgs, kThreads, 3) {
  const Tile tile(a, a.extents[blockIdx.x]);
  if (tile.count == 0) return;
  Bins totals, earlier;
  if (tile.digits.has_thread()) {
    const u32 own_bundle = tile.number >> a.bundle_bits;
#pragma unroll 4
    for (u32 bundle = 0; bundle <= (tile.tiles - 1) >> a.bundle_bits; ++bundle) {
      const Bins counts = tile.bundle(a, bundle);
      totals += counts;
      if (bundle < own_bundle) earlier += counts;
    }
#pragma unroll 8
    for (u32 other = own_bundle << a.bundle_bits; other < tile.number; ++other) earlier += tile.counts(a, other).wide();
  }
  u32 kept;
  earlier += totals.prefix(kept);
  if (a.pass_number == 0 && tile.number == 0 && threadIdx.x == 0) a.sorted.segments[tile.extent.table].count = kept;
  move_tile(input_of(a, tile.extent, a.pass_number).from(tile.start), tile.count, input_of(a, tile.extent, a.pass_number + 1),
            tile.digits, a.pass_number, [&](Bins, Bins) { return earlier; });
}

#endif
