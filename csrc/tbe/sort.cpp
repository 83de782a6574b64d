// Sorts the lookups of each table by row on the CPU: a stable radix sort over only the bits that the table needs.
// Small tables are sorted side by side, a thread each; a large one is sorted by all threads.
// Macros: INDEX and OFFSET (types); POOLED, MEAN, WEIGHTED and PADDED (0 or 1); UNIT (see sorted.h);
// SOURCED (0 or 1), whether the sources are given.
#include <memory>

#include "common/cpu.h"
#include "tbe/sorted.h"

struct SortArgs {
  Layout layout;
  Lookups<INDEX, OFFSET> lookups;
  Sorted sorted;
  Entry* spare_entries;
  float* spare_scales;
#if SOURCED
  const u32* sources;
#endif
};

namespace {

constexpr bool kScaled = MEAN || WEIGHTED;
constexpr int kMaxBits = 11;
using Counts = u32[1 << kMaxBits];

struct Buffer {
  Entry* entries;
  float* scales;
};

void write_entries(const SortArgs& a, const Table& table, Buffer target, int threads) {
  const i64 batch = a.lookups.batch;
  u32 before = 0;
  for (int i = table.first_feature; i < table.end_feature; ++i) {
    const int feature = a.layout.by_table[i];
    const Range lookups = a.lookups.feature(feature);
    parallel_for(threads, threads, [&](i64 part) {
      for (i64 sample = batch * part / threads; sample < batch * (part + 1) / threads; ++sample) {
        const Range bag = a.lookups.bag(feature * batch + sample);
        const float factor = MEAN ? 1.0f / float(bag.size()) : 1.0f;
        for (u32 position = bag.begin; position < bag.end; ++position) {
          const u32 at = before + position - lookups.begin;
          target.entries[at] = {trained_row<PADDED>(a.layout, feature, table.rows, a.lookups.ids[position]),
                                source_of<POOLED, UNIT>(a.layout, feature, sample, position)};
#if SOURCED
          target.entries[at].source = a.sources[position];
#endif
          if (kScaled) target.scales[at] = WEIGHTED ? a.lookups.weights[position] * factor : factor;
        }
      }
    });
    before += lookups.size();
  }
}

// One pass, which drops the entries with no row. Returns the number kept. `counts` has room for each thread.
u32 move_entries(Buffer source, u32 count, Buffer target, int shift, int bits, int threads, Counts* counts) {
  const u32 mask = (1u << bits) - 1;
  const auto for_each_entry = [&](i64 part, auto visit) {
    for (u32 i = u64(count) * part / threads, end = u64(count) * (part + 1) / threads; i < end; ++i) {
      if (source.entries[i].row != kNoRow) visit(i, counts[part][source.entries[i].row >> shift & mask]);
    }
  };
  parallel_for(threads, threads, [&](i64 part) {
    for (u32 digit = 0; digit <= mask; ++digit) counts[part][digit] = 0;
    for_each_entry(part, [](u32, u32& seen) { ++seen; });
  });
  u32 kept = 0;
  for (u32 digit = 0; digit <= mask; ++digit) {
    for (int part = 0; part < threads; ++part) {
      const u32 own = counts[part][digit];
      counts[part][digit] = kept;
      kept += own;
    }
  }
  parallel_for(threads, threads, [&](i64 part) {
    for_each_entry(part, [&](u32 i, u32& place) {
      const u32 to = place++;
      target.entries[to] = source.entries[i];
      if (kScaled) target.scales[to] = source.scales[i];
    });
  });
  return kept;
}

void sort_table(const SortArgs& a, i64 number, int threads, Counts* counts) {
  const Table& table = a.layout.tables[number];
  Segment& segment = a.sorted.segments[number];
  const Buffer buffers[2] = {{a.sorted.entries + segment.start, kScaled ? a.sorted.scales + segment.start : nullptr},
                             {a.spare_entries + segment.start, kScaled ? a.spare_scales + segment.start : nullptr}};
  // Few entries are not worth many bins.
  const int needed = row_bits(table.rows),
            passes = ceil_div(needed, lesser(row_bits(segment.count + 32) + 1, kMaxBits));
  const int bits = ceil_div(needed, passes);
  write_entries(a, table, buffers[passes % 2], threads);
  for (int pass = 0; pass < passes; ++pass) {
    const int from = (passes - pass) % 2;
    segment.count = move_entries(buffers[from], segment.count, buffers[1 - from], pass * bits, bits, threads, counts);
  }
}

}  // namespace

CPU_KERNEL(tbe_sort, SortArgs) {
  const i64 tables = a.layout.table_count;
  bool good = true;
  for (i64 bag = 0; bag < a.layout.feature_count * a.lookups.batch; ++bag) a.lookups.bag(bag, good);
  const std::unique_ptr<bool[]> large(new bool[tables]);
  u32 start = 0;
  for (i64 t = 0; t < tables; ++t) {
    u32 size = 0;
    for (int i = a.layout.tables[t].first_feature; good && i < a.layout.tables[t].end_feature; ++i) {
      size += a.lookups.feature(a.layout.by_table[i]).size();
    }
    a.sorted.segments[t] = {start, size};
    large[t] = size > 16384 && size > a.lookups.count / (2 * threads);
    start += size;
  }
  if (!good) return;

  parallel_for(start < 4096 ? 1 : threads, tables, [&](i64 t) {
    Counts counts;
    if (!large[t]) sort_table(a, t, 1, &counts);
  });
  for (i64 t = 0; t < tables; ++t) {
    if (large[t]) sort_table(a, t, threads, std::unique_ptr<Counts[]>(new Counts[threads]).get());
  }
}
