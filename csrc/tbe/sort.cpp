// Sorts the lookups of each table by row on the CPU: a stable radix sort over only the bits that the table needs.
// Small tables are sorted side by side, a thread each; a large one is sorted by all threads.
// Macros: INDEX and OFFSET (types); POOLED, MEAN, WEIGHTED and PADDED (0 or 1); UNIT (see sorted.h);
// SOURCED (0 or 1), whether the sources are given.
#include <cstring>
#include <memory>

#include "common/cpu.h"
#include "common/rising.h"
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
constexpr int kMaxBits = 13;
using Counts = u32[1 << kMaxBits];

struct Buffer {
  Entry* entries;
  float* scales;
};

// These three take copies of their arguments, which the stores cannot alias. The offsets have been checked.

// For the samples [first, end). A lookup's entry is `shift` past its position.
void write_entries(const SortArgs a, int feature, u32 rows, i64 first, i64 end, const Buffer target, u32 shift) {
  const OFFSET* offsets = a.lookups.offsets + feature * a.lookups.batch;
  for (i64 sample = first; sample < end; ++sample) {
    const Range bag{u32(offsets[sample]), u32(offsets[sample + 1])};
    const float factor = MEAN ? 1.0f / float(bag.size()) : 1.0f;
    for (u32 position = bag.begin; position < bag.end; ++position) {
      Entry entry{trained_row<PADDED>(a.layout, feature, rows, a.lookups.ids[position]),
                  source_of<POOLED, UNIT>(a.layout, feature, sample, position)};
#if SOURCED
      entry.source = a.sources[position];
#endif
      target.entries[position + shift] = entry;
      if (kScaled) target.scales[position + shift] = WEIGHTED ? a.lookups.weights[position] * factor : factor;
    }
  }
}

void count_digits(const Entry* entries, const Range share, int shift, u32 mask, u32* counts) {
  std::memset(counts, 0, (mask + 1) * sizeof(u32));
  for (u32 i = share.begin; i < share.end; ++i) {
    if (const u32 row = entries[i].row; row != kNoRow) ++counts[row >> shift & mask];
  }
}

void scatter(const Buffer source, const Range share, const Buffer target, int shift, u32 mask, u32* places) {
  for (u32 i = share.begin; i < share.end; ++i) {
    const Entry entry = source.entries[i];
    if (entry.row == kNoRow) continue;
    const u32 to = places[entry.row >> shift & mask]++;
    target.entries[to] = entry;
    if (kScaled) target.scales[to] = source.scales[i];
  }
}

void write_table(const SortArgs& a, const Table& table, Buffer target, int threads) {
  const i64 batch = a.lookups.batch;
  u32 before = 0;
  for (int i = table.first_feature; i < table.end_feature; ++i) {
    const int feature = a.layout.by_table[i];
    const Range lookups = a.lookups.feature(feature);
    parallel_for(threads, threads, [&](i64 part) {
      const i64 first = batch * part / threads, end = batch * (part + 1) / threads;
      write_entries(a, feature, table.rows, first, end, target, before - lookups.begin);
    });
    before += lookups.size();
  }
}

// One pass, which drops the entries with no row. Returns the number kept. `counts` has room for each thread.
u32 move_entries(Buffer source, u32 count, Buffer target, int shift, int bits, int threads, Counts* counts) {
  const u32 mask = (1u << bits) - 1;
  const auto share = [&](i64 part) { return Range{u32(count * part / threads), u32(count * (part + 1) / threads)}; };
  parallel_for(threads, threads, [&](i64 part) {
    count_digits(source.entries, share(part), shift, mask, counts[part]);
  });
  u32 kept = 0;
  for (u32 digit = 0; digit <= mask; ++digit) {
    for (int part = 0; part < threads; ++part) {
      const u32 own = counts[part][digit];
      counts[part][digit] = kept;
      kept += own;
    }
  }
  parallel_for(threads, threads, [&](i64 part) { scatter(source, share(part), target, shift, mask, counts[part]); });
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
  write_table(a, table, buffers[passes % 2], threads);
  for (int pass = 0; pass < passes; ++pass) {
    const int from = (passes - pass) % 2;
    segment.count = move_entries(buffers[from], segment.count, buffers[1 - from], pass * bits, bits, threads, counts);
  }
}

}  // namespace

CPU_KERNEL(tbe_sort, SortArgs) {
  const i64 tables = a.layout.table_count;
  const bool good = rises_within(a.lookups.offsets, a.layout.feature_count * a.lookups.batch + 1, a.lookups.count);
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
