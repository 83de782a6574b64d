// Prefix sums by reduce-then-scan, of `lines` independent sequences, each cut into `spans` spans. JOB says what is
// summed and where it goes:
//
//   count(line)                          the length of a sequence
//   load(a, line, i)                     its term i
//   store(a, line, i, before, term)      takes the sum of the terms before i
//   finish(line, total)
//
// With several spans, a first pass writes the sum of each. Sums are unsigned, so that overflow is defined.
#pragma once

#include "jagged/offsets.h"

struct Alarm {
  Fault* slot;
  i64 code;
};

enum CumsumForm { kInclusive, kExclusive, kComplete };

// A cumulative sum from IN to OUT.
struct Cumsum {
  OUT* out;
  const IN* in;
  i64 size, form;

  INLINE i64 count(i64) const { return size; }
  INLINE i64 load(const Alarm&, i64 line, i64 i) const { return in[line * size + i]; }
  INLINE void store(const Alarm& alarm, i64 line, i64 i, i64 before, i64 term) const {
    const i64 after = u64(before) + u64(term);
    const bool overflows = OUT(before) == before && (OUT(after) != after || ((before ^ after) & (term ^ after)) < 0);
    if (overflows && (form != kExclusive || i + 1 < size)) report(alarm.slot, alarm.code, line * size + i, term);
    out[line * (size + (form == kComplete)) + i] = form == kInclusive ? after : before;
  }
  INLINE void finish(i64 line, i64 total) const {
    if (form == kComplete) out[line * (size + 1) + size] = total;
  }
};

// Counted from a selection's `code`. opspack/jagged/faults.py words them.
enum SelectionFault { kNegativeLength, kTooManyRows, kBadPick, kBadStart };

// What a selection needs. Line 0 turns `lengths` into offsets, and line 1 does so for the lengths that Choice selects.
template <class Choice>
struct Selection {
  i64* offsets;
  i64* selected_offsets;
  const IN* lengths;
  i64 segments, selected, rows;
  Choice choice;

  INLINE i64 count(i64 line) const { return line ? selected : segments; }
  INLINE i64 load(const Alarm& alarm, i64 line, i64 i) const {
    if (line) return choice.length(*this, alarm, i);
    if (lengths[i] < 0) report(alarm.slot, alarm.code + kNegativeLength, i, lengths[i]);
    return greater<i64>(lengths[i], 0);
  }
  INLINE void store(const Alarm& alarm, i64 line, i64 i, i64 before, i64 term) const {
    if (line == 0) {
      if (u64(before) <= u64(rows) && term > rows - before) report(alarm.slot, alarm.code + kTooManyRows, i, term);
      offsets[i] = clamp(before, 0, rows);
    } else {
      selected_offsets[i] = before;
      choice.store(*this, i, term);
    }
  }
  INLINE void finish(i64 line, i64 total) const {
    if (line == 0) {
      offsets[segments] = clamp(total, 0, rows);
    } else {
      selected_offsets[selected] = total;
    }
  }
};

// The segments `picks`, less their first `starts` rows and cut to `longest`. A bad entry selects nothing.
struct Segments {
  OUT* selected_lengths;
  Ints picks, starts;
  i64 longest;

  INLINE i64 length(const Selection<Segments>& from, const Alarm& alarm, i64 i) const {
    const i64 pick = picks[i], start = starts.bytes ? starts[i] : 0;
    if (pick < 0 || pick >= from.segments) {
      report(alarm.slot, alarm.code + kBadPick, i, pick);
      return 0;
    }
    const i64 whole = greater<i64>(from.lengths[pick], 0);
    if (start < 0 || start > whole) {
      report(alarm.slot, alarm.code + kBadStart, i, start);
      return 0;
    }
    return lesser(whole - start, lesser(longest, from.rows));
  }
  INLINE void store(const Selection<Segments>&, i64 i, i64 length) const { selected_lengths[i] = length; }
};

// Each 32 rows are a segment, which keeps those that the mask does. See masks.h.
struct Mask {
  i64* bits;
  const u8* keeps;

  INLINE u32 word(i64 i, i64 rows) const {
    const u8* first = keeps + 32 * i;
    const int count = lesser(rows - 32 * i, 32ll);
    u32 word = 0;
    if (count == 32 && reinterpret_cast<u64>(first) % 8 == 0) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {  // The product moves the low bit of each byte into the top byte.
        const u64 bytes = reinterpret_cast<const u64*>(first)[k] & 0x0101010101010101ull;
        word |= u32(bytes * 0x0102040810204080ull >> 56) << 8 * k;
      }
    } else {
      for (int k = 0; k < count; ++k) word |= u32(first[k] & 1) << k;
    }
    return word;
  }
  INLINE i64 length(const Selection<Mask>& from, const Alarm&, i64 i) const { return count_bits(word(i, from.rows)); }
  INLINE void store(const Selection<Mask>& from, i64 i, i64) const {
    bits[i] = word(i, from.rows);
    if (i == 0) bits[from.selected] = 0;  // A spare entry, beside the last rank.
  }
};

using BySegment = Selection<Segments>;
using ByMask = Selection<Mask>;

struct Args {
  u64* sums;  // [lines, spans]
  i64 lines, spans, span_size;
  Alarm alarm;
  JOB job;

  INLINE Span terms(i64 line, i64 span) const {
    return {span * span_size, lesser((span + 1) * span_size, job.count(line))};
  }
};
