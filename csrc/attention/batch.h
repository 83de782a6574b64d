// The sequences of a batch, and what makes one invalid.
#pragma once

#include "jagged/offsets.h"

// Counted from a Batch's `code`. opspack/attention/faults.py words them.
enum SequenceFault { kTooManyQueries, kBadTargets };

// Its queries are its last rows.
struct Sequence {
  Span keys, queries;
  i64 targets;
};

INLINE bool lies_within(Span rows, const Offsets& offsets) {
  return 0 <= rows.begin && rows.begin <= rows.end && rows.end <= offsets.limit;
}

struct Batch {
  Offsets keys, queries;
  Ints targets;  // Without an array there are none.
  i64 context;
  i64 code;
  Fault* fault;

  INLINE i64 size() const { return keys.segments; }

  // Not clamped: see `is_valid`.
  INLINE Sequence operator[](i64 i) const {
    const Span own_keys = {keys.entries[i], keys.entries[i + 1]};
    return {own_keys, {queries.entries[i], queries.entries[i + 1]}, targets.bytes ? targets[i] : 0};
  }

  INLINE bool targets_fit(const Sequence& s) const {
    return s.targets >= 0 && s.targets <= greater(s.keys.size() - context, 0ll);
  }

  INLINE bool is_valid(const Sequence& s) const {
    return lies_within(s.keys, keys) && lies_within(s.queries, queries) && s.queries.size() <= s.keys.size() &&
           targets_fit(s);
  }

  // Both checks take the entries first, first + step, ... The second needs offsets that have passed the first.
  INLINE void check_offsets(i64 first, i64 step) const {
    keys.check(fault, first, step), queries.check(fault, first, step);
  }

  INLINE void check_sequences(i64 first, i64 step) const {
    for (i64 i = first; i < size(); i += step) {
      const Sequence s = (*this)[i];
      if (s.queries.size() > s.keys.size()) {
        report(fault, code + kTooManyQueries, i, s.queries.size());
      } else if (!targets_fit(s)) {
        report(fault, code + kBadTargets, i, s.targets);
      }
    }
  }
};
