// Starts the rows that a step has given out: each gets its id's initial values, and fresh optimizer state.
// Macros: WEIGHT (a type); CACHED (0 or 1).
#pragma once

#include "tbe/cache_view.h"
#include "tbe/dynamic/admit.h"

constexpr u32 kStartTile = 512;  // A table has a task for so many of its entries, and they share its new rows.

// Where a row and its states are. A state that the rule lacks is null.
struct NewRow {
  WEIGHT* weight;
  float* states[2];
  float* row_state;
};

struct StartArgs {
  Layout layout;
  Maps maps;
  const u32* new_rows;
  const Outcome* outcomes;
  WEIGHT* weight;
  float* states[2];
  float* row_state;
  double initial_state;
  Fault* warnings;
  i64 first_code;
#if CACHED
  CachedRows<WEIGHT> cache;
#endif

  INLINE u32 first_task(i64 table) const { return outcomes[table].start / kStartTile + u32(table); }
  INLINE i64 table_of(u32 task) const {
    return first_true<i64>(1, layout.table_count, [&](i64 t) { return first_task(t) > task; }) - 1;
  }

  // The task's part of `new_rows`. The caller that `leads` also tells of refusals.
  INLINE Range share(i64 table, u32 task, bool leads) const {
    const Outcome own = outcomes[table];
    const u64 number = task - first_task(table), each = ceil_div(own.admitted, greater(ceil_div(own.entries, kStartTile), 1u));
    if (leads && number == 0 && own.refused > 0) report(warnings, first_code + table, 0, own.refused);
    return {own.start + u32(lesser<u64>(number * each, own.admitted)),
            own.start + u32(lesser<u64>((number + 1) * each, own.admitted))};
  }

  INLINE NewRow place_of(const Table& table, u32 row) const {
    const auto within = [](float* state, u64 at) { return state ? state + at : nullptr; };
    const u64 at = table.start + u64(row) * u32(table.dim);
    NewRow data{weight + at, {within(states[0], at), within(states[1], at)}, within(row_state, table.first_row + row)};
#if CACHED
    if (const i32 slot = cache.slots[table.first_row + row]; slot >= 0) {  // The update that follows marks it dirty.
      const u64 cached = u64(slot) * u32(cache.pitch);
      data.weight = cache.weight + cached;
      if (cache.states[0]) data.states[0] = cache.states[0] + cached, data.states[1] = within(cache.states[1], cached);
      if (cache.row_state) data.row_state = cache.row_state + slot;
    }
#endif
    return data;
  }
};
