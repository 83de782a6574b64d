// Packs features that lie in tensors of their own into the one batch that the lookup kernels take.
//
// Ids are checked here, where their feature and position are still the caller's. Bad ones become -1, and so does the
// padding of a pooled feature. Pooled features are compacted, so that unused values lengthen no bag, and a mean becomes
// a weighted sum. An unpooled feature keeps its positions, and is one bag.
// Macros: POOLED, WEIGHTED and MEAN (0 or 1); the last two tell whether any feature is so.
// INDEX (a type) is that of the packed ids.
#pragma once

#include "tbe/layout.h"

constexpr int kMaxInputs = 32;
constexpr int kFaultKinds = 3;  // Each feature has a code for each FaultKind.

struct Input {
  const void* ids;
  i64 count;
  i64 stride;            // Of the ids, which are often a column of a matrix.
  const void* offsets;   // Null if all bags have one length.
  const float* weights;  // Or null.
};

// What is the same for a feature in each call.
struct Form {
  u32 rows;
  i32 padding;
  u8 wide_ids, wide_offsets, mean;
  u8 raw;  // Its table is dynamic, and takes any id.
};

struct PackArgs {
  INDEX* ids;
  i32* offsets;
  float* weights;
  i64 capacity;
  i64 batch;
  const Form* forms;
  Fault* offset_faults;
  Fault* id_faults;
  i64 first_code;
  i64 first, count, total;  // This launch has `count` features from `first` on, of `total`.
  Input inputs[kMaxInputs];

  INLINE i64 bags_each() const { return POOLED ? batch : 1; }
  // Where the launch before this one stopped.
  INLINE u32 start() const { return first > 0 ? offsets[first * bags_each()] : 0; }
  // The last launch also fills what is left with padding.
  INLINE u32 stop(u32 end) const { return first + count == total ? u32(capacity) : end; }

  INLINE void pad(u32 at) const {
    ids[at] = -1;
    if (WEIGHTED) weights[at] = 0;
  }
};

INLINE i64 read_integer(const void* data, bool wide, i64 at) {
  return wide ? static_cast<const i64*>(data)[at] : static_cast<const i32*>(data)[at];
}

// One feature of a launch.
struct Packer {
  Input input;
  Form form;
  u32 number;
  Range used;    // Of its values.
  Range packed;  // Of the result.

  static INLINE Packer of(const PackArgs& a, int own) {
    Packer p{a.inputs[own], a.forms[a.first + own], u32(a.first + own), {0, u32(a.inputs[own].count)}, {0, 0}};
    if (p.input.offsets != nullptr) {
      const i64 begin = p.offset(a, 0), end = p.offset(a, a.batch);
      p.used = 0 <= begin && begin <= end && end <= p.input.count ? Range{u32(begin), u32(end)} : Range{0, 0};
    }
    return p;
  }

  INLINE u32 room() const { return POOLED ? used.size() : u32(input.count); }

  // Only bad offsets into values that features share can ask for more than the capacity.
  INLINE void place(const PackArgs& a, u64 start) {
    packed = {u32(lesser<u64>(start, a.capacity)), u32(lesser<u64>(start + room(), a.capacity))};
  }

  INLINE i64 offset(const PackArgs& a, u32 bag) const {
    if (input.offsets == nullptr) return bag * (u32(input.count) / u32(a.batch));
    return read_integer(input.offsets, form.wide_offsets, bag);
  }

  INLINE u32 position_of(u32 at) const { return at - packed.begin + (POOLED ? used.begin : 0); }

  INLINE i64 id(u32 at) const {
    const u32 position = position_of(at);
    if (!POOLED && position - used.begin >= used.size()) return -1;
    return read_integer(input.ids, form.wide_ids, position * input.stride);
  }

  INLINE bool is_good(i64 id) const { return sizeof(INDEX) == 8 && form.raw ? id != -1 : u64(id) < form.rows; }
  INLINE bool keeps(i64 id) const { return is_good(id) && (!POOLED || id != form.padding); }
  INLINE float weight(u32 at) const { return input.weights != nullptr ? input.weights[position_of(at)] : 1.0f; }

  INLINE void fault(const PackArgs& a, Fault* slot, FaultKind kind, i64 position, i64 value) const {
    report(slot, a.first_code + kFaultKinds * number + kind, position, value);
  }

  INLINE void write_id(const PackArgs& a, u32 at, i64 id) const {
    if (!is_good(id) && id != -1) fault(a, a.id_faults, kBadId, position_of(at), id);
    a.ids[at] = keeps(id) ? INDEX(id) : -1;
    if (WEIGHTED && !form.mean) a.weights[at] = weight(at);
  }

  // A bag's place in the result. Only the caller that `leads` checks and writes its offsets.
  INLINE Range write_bag(const PackArgs& a, u32 bag, bool leads) const {
    const i64 begin = offset(a, bag), end = offset(a, bag + 1);
    const auto moved = [&](i64 own) {
      return packed.begin + u32(lesser<i64>(greater<i64>(own, used.begin) - used.begin, packed.size()));
    };
    if (leads) {
      if (u64(begin) > u64(input.count)) {
        fault(a, a.offset_faults, kOffsetOutside, bag, begin);
      } else if (u64(end) > u64(input.count) || end < begin) {
        fault(a, a.offset_faults, u64(end) > u64(input.count) ? kOffsetOutside : kOffsetDecreases, bag + 1, end);
      }
      if (POOLED) a.offsets[number * a.batch + bag + 1] = moved(end);
    }
    return {moved(begin), moved(end)};
  }

  // The offsets that no bag writes.
  INLINE void write_edges(const PackArgs& a) const {
    if (number == 0) a.offsets[0] = 0;
    if (!POOLED) a.offsets[number + 1] = packed.end;
  }

  // A mean takes two passes over every `step`-th lookup of `bag`.
  INLINE u32 count_kept(Range bag, u32 step) const {
    u32 kept = 0;
    for (u32 at = bag.begin; form.mean && at < bag.end; at += step) kept += keeps(id(at));
    return kept;
  }

  INLINE void write_mean(const PackArgs& a, Range bag, u32 step, u32 kept) const {
    const float factor = 1.0f / float(greater(kept, 1u));
    for (u32 at = bag.begin; form.mean && at < bag.end; at += step) a.weights[at] = weight(at) * factor;
  }
};
