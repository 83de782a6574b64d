// Lists the lookups of a located batch by table, each with its id: the form in which a gradient waits for its rows.
// Macros: OFFSET (a type); POOLED, MEAN, WEIGHTED and PADDED (0 or 1); UNIT (see sorted.h).
#pragma once

#include "tbe/dynamic/shape.h"
#include "tbe/sorted.h"

struct ListArgs {
  Layout layout;
  Lookups<i32, OFFSET> lookups;
  RawEntry* entries;
  float* scales;
  Segment* segments;
  u32* places;  // Where the entries of each feature of Layout::by_table start, and where the last end.

  INLINE int features() const { return layout.tables[layout.table_count - 1].end_feature; }
  INLINE u64 size_of(int listed) const { return listed < features() ? lookups.feature(layout.by_table[listed]).size() : 0; }

  // Only bad offsets make the sizes add up to more than there are lookups.
  INLINE void place(int listed, u64 before) const { places[listed] = u32(lesser<u64>(before, lookups.count)); }

  INLINE void write_segment(i64 table) const {
    const u32 start = places[layout.tables[table].first_feature];
    segments[table] = {start, places[layout.tables[table].end_feature] - start};
  }

  // The bag that has `position`, by a galloping search from the bag `low`, or a binary one if that is -1.
  INLINE i64 sample_of(const OFFSET* offsets, i64 low, u32 position) const {
    i64 high = lookups.batch - 1;
    for (i64 step = 1; low >= 0 && low + step <= high; step *= 2) {
      if (offsets[low + step] > position) {
        high = low + step - 1;
      } else {
        low += step;
      }
    }
    return first_true<i64>(greater<i64>(low, 0), high, [&](i64 s) { return offsets[s + 1] > position; });
  }

  // Writes every `stride`-th entry of [begin, end).
  INLINE void write(u32 begin, u32 end, u32 stride) const {
    end = lesser(end, places[features()]);
    for (u32 at = begin; at < end;) {
      const int listed = first_true(0, features(), [&](int i) { return places[i + 1] > at; });
      const int feature = layout.by_table[listed];
      const OFFSET* offsets = lookups.offsets + feature * lookups.batch;
      const u32 shift = u32(offsets[0]) - places[listed], stop = lesser(end, places[listed + 1]);
      for (i64 sample = -1; at < stop; at += stride) {
        const u32 position = at + shift;
        const i32 row = lookups.ids[position];
        const bool pads = PADDED && row == layout.features[feature].padding;
        const i64 id = pads ? -1 : located_id(lookups.ids, lookups.count, position);
        sample = POOLED ? sample_of(offsets, sample, position) : 0;
        entries[at] = {u32(row), source_of<POOLED, UNIT>(layout, feature, u32(sample), position), id};
        if (MEAN || WEIGHTED) {
          const float factor = MEAN ? 1.0f / float(greater(lookups.bag(feature * lookups.batch + sample).size(), 1u)) : 1.0f;
          scales[at] = WEIGHTED ? lookups.weights[position] * factor : factor;
        }
      }
    }
  }
};
