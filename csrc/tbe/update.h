// What the CPU and CUDA update kernels share: their arguments, and stochastic rounding.
// Macros: WEIGHT and GRAD (types); RULE (of rules.h); POOLED, SCALED, STOCHASTIC, LR_SCALED and CACHED (0 or 1).
#pragma once

#include "tbe/cache_view.h"
#include "tbe/rules.h"
#include "tbe/sorted.h"

static_assert(RULE::kStates <= 2, "the kernels pass on two states per element at most");

// Where a row and its states are.
struct RowData {
  WEIGHT* weight;
  float* states[2];
  float* row_state;
  u8* dirty;  // Null outside the cache.

  INLINE void mark_changed() const {
    if (CACHED && dirty != nullptr) *dirty = 1;
  }
};

struct Update {
  Layout layout;
  Sorted sorted;
  const GRAD* grad;
  i64 grad_stride;
  const float* factor;
  WEIGHT* weight;
  float* states[2];  // Laid out like the weight.
  float* row_state;
  const Settings* settings;
  Counters* counters;
  const float* lr_scales;  // Of each table, if LR_SCALED.
#if CACHED
  CachedRows<WEIGHT> cache;
#endif

  INLINE Step step_for(Step step, i64 table) const {
    if (LR_SCALED) step.lr *= lr_scales[table];
    return step;
  }

  // `entry` is where the row's entries start.
  INLINE RowData data_of(const Table& table, u32 row, u32 entry) const {
    const i64 at = table.start + u64(row) * u32(table.dim);
    RowData data{
        weight + at, {states[0] + at, states[1] + at}, row_state + (RULE::kUpdates ? table.first_row + row : entry)};
#if CACHED
    if (const i32 slot = cache.slots[table.first_row + row]; slot >= 0) {
      const u64 cached = u64(slot) * u32(cache.pitch);
      data.weight = cache.weight + cached, data.dirty = cache.dirty + slot;
      if (cache.states[0]) data.states[0] = cache.states[0] + cached, data.states[1] = cache.states[1] + cached;
      if (cache.row_state) data.row_state = cache.row_state + slot;
    }
#endif
    return data;
  }
};

// Rounds floats to WEIGHT's grid, up or down at random so that the mean is exact. The noise depends on the step's seed,
// the row and the column alone, never on timing. F and U are float and u32, or vectors of them.
template <class F, class U>
struct StochasticRounder {
  U noise;

  INLINE StochasticRounder(const Step& step, i64 row, U column)
      : noise(scramble(column * 0x632be5abu + (u32(row) * 0x9e3779b1u + step.seed))) {}

  INLINE F operator()(F x) {
    constexpr int kDropped = kSame<WEIGHT, Half> ? 13 : 16;
    noise = noise * 0x2c9277b5u + 0xac564b05u;
#ifdef __CUDACC__
    // This maps Half's subnormals onto float's, in fewer instructions than the lift below. A CPU is slow on subnormals.
    if constexpr (kSame<WEIGHT, Half>) {
      const U rounded = (bit_cast<U>(x * 0x1p-112f) + (noise >> (32 - kDropped))) & ~0u << kDropped;
      return x == x ? bit_cast<F>(rounded) * 0x1p112f : x;
    }
#endif
    // Half's subnormals are spaced like the numbers from 2^-14 to 2^-13, so they are rounded there.
    F lift = {};
    if constexpr (kSame<WEIGHT, Half>) {
      const U bits = bit_cast<U>(x);
      lift = bit_cast<F>((bits & 0x7fffffffu) < 0x38800000u ? (bits & 0x80000000u) | 0x38800000u : U{});
    }
    const U rounded = (bit_cast<U>(kSame<WEIGHT, Half> ? x + lift : x) + (noise >> (32 - kDropped))) & ~0u << kDropped;
    return x == x ? bit_cast<F>(rounded) - lift : x;
  }

  template <class To, class From>
  static INLINE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }
};
