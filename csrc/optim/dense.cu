// An optimizer's step on many dense parameters (multi-tensor apply). A rule with measures reads each row twice.
#include "common/pack.cuh"
#include "optim/dense.h"

using R = RULE;

// Counts each parameter's step. Its blocks could not, since none knows whether another has read the count yet.
CUDA_KERNEL(dense_count_steps, DenseArgs, kThreads, 1) {
  if (threadIdx.x >= a.count || a.skips()) return;
  a.steps[threadIdx.x] = Step::next(a.settings, a.parameters[threadIdx.x].counters, a.factor);
}

// Combines `value` over each `team` neighbouring threads, in a fixed order. The whole block calls it.
INLINE float combine_in_team(float value, int team) {
  __shared__ float of_warps[kThreads / kWarp];
  value = warp_reduce(value, 1, team, R::template combine<float>);
  if (team <= kWarp) return value;
  __syncthreads();  // An earlier call may still be reading.
  if (lane_id() == 0) of_warps[warp_id()] = value;
  __syncthreads();
  const int warps = team / kWarp, first = warp_id() & -warps;
  value = of_warps[first];
  for (int i = 1; i < warps; ++i) value = R::template combine<float>(value, of_warps[first + i]);
  return value;
}

struct Element {
  float g, w, states[R::kStates + 1];
};

CUDA_KERNEL(dense_update, DenseArgs, kThreads, 4) {
  if (a.skips()) return;
  const int number = a.parameter_of(blockIdx.x);
  const Parameter& p = a.parameters[number];
  const Step step = a.steps[number];
  const float limit = float(a.limit);
  const int team = 1 << p.team_bits, member = threadIdx.x & (team - 1);
  const i64 row = a.first_row(number, blockIdx.x) + (threadIdx.x >> p.team_bits), at = row * p.dim;
  const int dim = int(greater<i64>(lesser(p.dim, p.size - at), 0));  // 0 for a team past the last row.
  float* const states[] = {p.first_state, p.second_state};

  const auto for_each_element = [&](bool with_states, auto body) {
#pragma unroll 1
    for (int first = member; first < dim; first += kPerThread * team) {
      Element elements[kPerThread] = {};
#pragma unroll
      for (int k = 0; k < kPerThread; ++k) {
        const int column = first + k * team;
        if (column >= dim) continue;
        elements[k].g = to_float(p.grad[at + column]), elements[k].w = to_float(p.weight[at + column]);
#pragma unroll
        for (int s = 0; s < R::kStates; ++s) elements[k].states[s] = with_states ? states[s][at + column] : 0.0f;
      }
#pragma unroll
      for (int k = 0; k < kPerThread; ++k) {
        elements[k].g = clamped(step.factor * elements[k].g, limit);
        if (first + k * team < dim) body(at + first + k * team, elements[k]);
      }
    }
  };

  float measures[R::kMeasures + 1] = {};
  float row_state = R::kRowState && dim > 0 ? p.row_state[row] : 0.0f;
  if constexpr (R::kMeasures > 0) {
    for_each_element(R::kMeasuresStates, [&](i64, Element& e) { R::measure(step, e.g, e.w, e.states, measures); });
#pragma unroll
    for (int m = 0; m < R::kMeasures; ++m) measures[m] = combine_in_team(measures[m], team);
  }
  const R::Row own = R::begin(step, measures, dim, row_state);
  if constexpr (R::kRowState) {
    __syncthreads();  // The whole team has read the old state.
    if (member == 0 && dim > 0) p.row_state[row] = row_state;
  }
  for_each_element(true, [&](i64 i, Element& e) {
    R::apply(step, own, e.g, e.w, e.states);
    p.weight[i] = from_float<WEIGHT>(e.w);
#pragma unroll
    for (int s = 0; s < R::kStates; ++s) states[s][i] = e.states[s];
  });
}
