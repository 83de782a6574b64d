// The tables of a module and a batch of lookups, as kernels see them. opspack/tbe/kernels/arguments.py packs these structs.
#pragma once

#include "common/base.h"
#include "common/fault.h"

struct alignas(16) Table {
  i64 start;      // Its first element in the flat weight.
  i64 first_row;  // Its first row among the rows of all tables.
  u32 rows;
  i32 dim;
  i32 first_feature;  // Its features, unless it is frozen, are Layout::by_table[first_feature, end_feature).
  i32 end_feature;
};

struct alignas(16) Feature {
  i64 start;
  u32 rows;
  i32 dim;
  i32 column;  // Where it starts in a row of the output.
  i32 table;
  i32 first_task;  // Its first entry in Layout::task_features.
  i32 padding;     // A row that it reads but does not train, or -1.
};

struct Layout {
  const Table* tables;
  const Feature* features;
  const i32* by_table;       // Feature numbers, ordered by table.
  const i32* task_features;  // The feature of each warp that v1 needs for 32 samples.
  i64 table_count;
  i64 feature_count;
  i64 width;  // Of a row of the output.
};

// Fault codes, counted from Lookups::first_code. A bad id has kBadId plus its table's number.
enum FaultKind { kOffsetOutside, kOffsetDecreases, kBadId };

// Stands for padding and for a bad id.
constexpr u32 kNoRow = 0xffffffffu;

struct Range {
  u32 begin, end;
  INLINE u32 size() const { return end - begin; }
};

// What the sum of a bag is multiplied by.
template <bool Mean>
INLINE float pooling_factor(u32 length) {
  return Mean && length > 0 ? 1.0f / float(length) : 1.0f;
}

// Consecutive lookups of one feature, or of none (-1), as before the first offset and after the last.
struct FeatureRun {
  int feature;
  Range range;
};

template <class Index, class Offset>
struct Lookups {
  const Index* ids;
  const Offset* offsets;
  const float* weights;  // Per lookup, or null.
  i64 count;
  i64 batch;
  Fault* offset_faults;
  Fault* id_faults;
  i64 first_code;

  // The lookups of the bags [first, last), which is empty if those two offsets are bad.
  INLINE Range span(i64 first, i64 last) const {
    const i64 begin = offsets[first], end = offsets[last];
    return 0 <= begin && begin <= end && end <= count ? Range{u32(begin), u32(end)} : Range{0, 0};
  }

  // The lookups of one bag. Bad offsets are reported, and clear `good`.
  INLINE Range bag(i64 number, bool& good) const {
    const i64 begin = offsets[number], end = offsets[number + 1];
    if (0 <= begin && begin <= end && end <= count) return {u32(begin), u32(end)};
    good = false;
    if (u64(begin) > u64(count)) {
      report(offset_faults, first_code + kOffsetOutside, number, begin);
    } else {
      report(offset_faults, first_code + (u64(end) > u64(count) ? kOffsetOutside : kOffsetDecreases), number + 1, end);
    }
    return {0, 0};
  }

  INLINE Range bag(i64 number) const {
    bool good;
    return bag(number, good);
  }

  INLINE Range feature(i64 number) const { return span(number * batch, (number + 1) * batch); }

  // The run that `range` starts with. It is empty only if `range` is, whatever the offsets hold.
  INLINE FeatureRun first_run(const Layout& layout, Range range) const {
    const int features = int(layout.feature_count);
    const int next = first_true(0, features + 1, [&](int f) { return offsets[f * batch] > i64(range.begin); });
    if (next > features) return {-1, range};
    return {next - 1, {range.begin, u32(lesser<i64>(range.end, offsets[next * batch]))}};
  }

  INLINE int feature_at(const Layout& layout, u32 position) const {
    return first_run(layout, {position, position + 1}).feature;
  }

  // The row that `id`, read at `position`, stands for, or kNoRow. Bad ids are reported; -1 is padding.
  INLINE u32 row(i64 id, u32 position, const Feature& feature) const {
    if (u64(id) < feature.rows) return u32(id);
    if (id != -1) report(id_faults, first_code + kBadId + feature.table, position, id);
    return kNoRow;
  }
};
