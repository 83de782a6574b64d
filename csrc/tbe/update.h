// What the CPU and CUDA update kernels share: their arguments, and stochastic rounding.
// Macros: WEIGHT and GRAD (types); RULE (of rules.h); POOLED, SCALED and STOCHASTIC (0 or 1).
#pragma once

#include "tbe/rules.h"
#include "tbe/sorted.h"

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

  // The row state of `row`, whose entries start at `entry`.
  INLINE float& state_of(const Table& table, u32 row, u32 entry) const {
    return row_state[RULE::kUpdates ? table.first_row + row : entry];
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
