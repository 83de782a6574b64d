// Sums the gradient of a row in a lane group or a warp, and applies the optimizer to it.
// Macros: WIDE (0 or 1), whether some table has more than one slice.
#pragma once

#include "tbe/lanes.cuh"
#include "tbe/update.h"

// A row that is added to a sum: where it starts among the rows of its kind, and what it is multiplied by.
template <class Place>
struct Term {
  Place place;
  float scale;
};

// Adds up the terms `term(i)` for every `step`-th i from `begin` to before `end`, in order, a few in flight. The whole
// warp calls it, with a range for each lane group.
template <Access How, class T, int V, class Terms>
INLINE Values sum_terms(const T* rows, const Lane<V>& lane, u32 begin, u32 end, u32 step, Terms term) {
  // Four terms in fp32 take 32 registers, which only a kernel with no states or 16-bit rows to unpack can spare.
  constexpr int kDepth = V > 1 && (sizeof(T) == 2 || (sizeof(WEIGHT) == 4 && RULE::kStates == 0)) ? 4 : 2;
  Values sum;
  const auto add = [&](auto depth) {
    constexpr int kCount = decltype(depth)::kValue;
    Fragment<T, V> pieces[kCount];
    float scales[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k, begin += step) {
      const bool wanted = begin < end;
      const auto next = term(wanted ? begin : 0);
      pieces[k].template load<How>(rows + next.place, lane, wanted);
      scales[k] = !SCALED ? 1.0f : wanted ? next.scale : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) sum.add(pieces[k], scales[k]);
  };
  if (!__any_sync(kAllLanes, begin + step < end)) {
    add(Constant<1>{});
  } else {
#pragma unroll 1
    do {
      add(Constant<kDepth>{});
    } while (__any_sync(kAllLanes, begin < end));
  }
  return sum;
}

// The same for one row by the whole warp: its groups take turns at the terms, and each gets the total.
template <Access How, class T, int V, class Terms>
INLINE Values sum_terms_by_warp(const T* rows, const Lane<V>& lane, u32 begin, u32 end, Terms term) {
  const int bits = group_bits(lane.dim);
  Values sum = sum_terms<How>(rows, lane, begin + (lane_id() >> bits), end, kWarp >> bits, term);
  for (int step = 1 << bits; step < kWarp; step *= 2) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) sum.at[e] += __shfl_xor_sync(kAllLanes, sum.at[e], step);
  }
  return sum;
}

// What becomes of a lane group's sum.
struct Target {
  bool active;
  u32 row;
  u32 entry;       // The row's first.
  float* partial;  // If not null, the sum is only a part of the row's, and is stored here. The same across the warp.
};

// Delivers `sum(lane)` to `target`, slice by slice. The whole warp calls it.
template <int V, class Sum>
INLINE void deliver(const Update& u, const Step& step, const Table& table, Target target, Sum sum) {
  using R = RULE;
  const int slices = WIDE ? slice_count(table.dim) : 1, group = 1 << group_bits(table.dim);
  const bool updates = target.active && target.partial == nullptr;
  const RowData data = u.data_of(table, target.row, target.entry);
  const bool leads = updates && (lane_id() & (group - 1)) == 0;
  float row_state = R::kRowState && R::kUpdates && updates ? *data.row_state : 0.0f;
  float measures[R::kMeasures + 1] = {};
  typename R::Row row = {};
  const auto begin_row = [&] {
#pragma unroll
    for (int m = 0; m < R::kMeasures; ++m) measures[m] = warp_reduce(measures[m], 1, group, R::template combine<float>);
    row = R::begin(step, measures, table.dim, row_state);
    if (R::kRowState && leads) *data.row_state = row_state;
  };
  if (leads) data.mark_changed();

  // Measures need the whole row first. A row of several slices does not fit in registers, so it is summed twice.
  const bool twice = R::kMeasures > 0 && slices > 1 && target.partial == nullptr;
#pragma unroll 1
  for (int round = twice ? 0 : 1; round < (twice && !R::kUpdates ? 1 : 2); ++round) {
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
      const Lane<V> lane(table.dim, slice);
      Fragment<WEIGHT, V> weight;
      Fragment<float, V> states[R::kStates + 1];
      weight.template load<Access::kStream>(data.weight, lane, updates && R::kUpdates);
#pragma unroll
      for (int s = 0; s < R::kStates; ++s) {
        states[s].template load<Access::kStream>(data.states[s], lane, updates && (round == 1 || R::kMeasuresStates));
      }
      Values g = sum(lane);
      if (target.partial != nullptr) {
        if (target.active) g.store<Access::kPlain>(target.partial, lane);
        continue;
      }
      g.scale(step.factor);
      const auto states_at = [&](int e, float* own) {
#pragma unroll
        for (int s = 0; s < R::kStates; ++s) own[s] = states[s][e];
      };
      if (R::kMeasures > 0 && (round == 0 || !twice)) {
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) {
          float own[R::kStates + 1];
          states_at(e, own);
          R::measure(step, g.at[e], weight[e], own, measures);
        }
        if (slice == slices - 1) begin_row();
      }
      if (R::kMeasures == 0 && slice == 0) {
        if (R::kRowState) __syncwarp();  // Every lane has read the old state.
        begin_row();
      }
      if constexpr (R::kUpdates) {
        if (round == 0 || !updates) continue;
        Values w, next[R::kStates + 1];
        StochasticRounder<float, u32> round_at_random(step, table.first_row + target.row, lane.first);
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) {
          float own[R::kStates + 1];
          states_at(e, own);
          w.at[e] = weight[e];
          R::apply(step, row, g.at[e], w.at[e], own);
          if (STOCHASTIC) w.at[e] = round_at_random(w.at[e]);
#pragma unroll
          for (int s = 0; s < R::kStates; ++s) next[s].at[e] = own[s];
        }
        w.store<Access::kStream>(data.weight, lane);
#pragma unroll
        for (int s = 0; s < R::kStates; ++s) next[s].template store<Access::kStream>(data.states[s], lane);
      }
    }
  }
}
