// Applies a rule to one row on the CPU, for tables and for dense parameters.
#pragma once

#include "common/simd.h"
#include "tbe/rules.h"

template <auto Function>
struct Named {};

template <class R>
INLINE float combine_lanes(Floats x) {
  if constexpr (kSame<Named<&R::template combine<float>>, Named<&Rule::combine<float>>>) return sum(x);
  float total = x[0];
  for (int lane = 1; lane < kLanes; ++lane) total = R::template combine<float>(total, x[lane]);
  return total;
}

// `grad(column, lanes)` loads the row's gradient, and `rounded(w)` gives what to store for each vector in turn.
template <class R, class Weight, class Grad, class Rounded>
INLINE void apply_rule(const Step& step, int dim, Weight* weight, float* const* element_states, float* row_state,
                       Grad grad, Rounded rounded) {
  const auto for_each_vector = [&](auto body) __attribute__((always_inline)) {
    int column = 0;
    for (; column + kLanes <= dim; column += kLanes) body(column, kLanes);
    if (column < dim) body(column, dim - column);
  };

  float totals[R::kMeasures + 1] = {}, unused = 0;
  if constexpr (R::kMeasures > 0) {
    Floats measures[R::kMeasures] = {};
    for_each_vector([&](int column, int lanes) __attribute__((always_inline)) {
      Floats w = R::kUpdates ? load(weight + column, lanes) : Floats{}, states[R::kStates + 1];
      for (int s = 0; s < R::kStates; ++s) states[s] = load(element_states[s] + column, lanes);
      R::measure(step, grad(column, lanes), w, states, measures);
    });
    for (int m = 0; m < R::kMeasures; ++m) totals[m] = combine_lanes<R>(measures[m]);
  }
  const typename R::Row row = R::begin(step, totals, dim, R::kRowState ? *row_state : unused);
  if (!R::kUpdates) return;
  for_each_vector([&](int column, int lanes) __attribute__((always_inline)) {
    Floats w = load(weight + column, lanes), states[R::kStates + 1];
    for (int s = 0; s < R::kStates; ++s) states[s] = load(element_states[s] + column, lanes);
    R::apply(step, row, grad(column, lanes), w, states);
    store(weight + column, rounded(w), lanes);
    for (int s = 0; s < R::kStates; ++s) store(element_states[s] + column, states[s], lanes);
  });
}
