// The arguments of an optimizer's step on many dense parameters at once (multi-tensor apply).
// They are passed by value, so that gradients may lie elsewhere at each step and a CUDA graph still holds them.
// Macros: WEIGHT and GRAD (types); RULE (of rules.h).
#pragma once

#include "tbe/rules.h"

constexpr int kMostParameters = 48;  // A kernel's arguments have 4 KB.
constexpr int kThreads = 256;
constexpr int kPerThread = 4;  // The elements that a thread has in flight.

// It is cut into rows of `dim` elements, of which the last may be short. A team of threads takes a row.
struct Parameter {
  WEIGHT* weight;
  const GRAD* grad;
  float* first_state;
  float* second_state;
  float* row_state;
  Counters* counters;
  i64 size, dim;
  i64 team_bits;  // log2 of the threads in a team.
  i64 end_block;  // Its blocks follow those of the parameter before.
};

struct DenseArgs {
  const Settings* settings;
  const float* factor;  // Or null.
  const bool* skip;     // Or null. If it is set, nothing changes.
  double limit;         // On the size of a gradient's elements, after the factor.
  Step* steps;          // Room for that of each parameter, on CUDA.
  i64 count;
  Parameter parameters[kMostParameters];

  INLINE bool skips() const { return skip != nullptr && *skip; }
  INLINE int parameter_of(i64 block) const {
    return first_true(0, int(count), [&](int i) { return parameters[i].end_block > block; });
  }
  INLINE i64 first_row(int number, i64 block) const {
    return (block - (number > 0 ? parameters[number - 1].end_block : 0)) * (kThreads >> parameters[number].team_bits);
  }
};
static_assert(sizeof(DenseArgs) <= 4096);

// It keeps NaN.
template <class T>
INLINE T clamped(T x, T limit) {
  return x > limit ? limit : x < -limit ? -limit : x;
}
