// The gradient of per-sample weights: each row's dot product with the gradient of its bag. A lane group per bag.
#include "tbe/lookup.cuh"

CUDA_KERNEL(tbe_weights_grad, LookupArgs, kBagThreads, 6) {
  const OwnBag bag(a);
  const int group = 1 << group_bits(bag.feature.dim);
  const float factor = pooling_factor(bag.range.size());
  with_vector(bag.feature.dim, [&](auto vector) {
    constexpr int V = decltype(vector)::kValue;
    for (int slice = 0; slice < slice_count(bag.feature.dim); ++slice) {
      const Lane<V> lane(bag.feature.dim, slice);
      Values grad;
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        if (!bag.exists || !lane.holds(e / V)) continue;
        grad.at[e] = to_float(output_row(a, bag.feature, bag.sample)[lane.column(e / V) + e % V]);
      }
      stream_rows(a, bag.feature, lane, bag.range, [&](u32 position, const auto& piece, float) {
        float dot = 0;
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) dot += grad.at[e] * piece[e];
        dot = factor * warp_sum(dot, 1, group);
        if (position >= bag.range.end || lane_id() % group != 0) return;
        a.weights_grad[position] = slice > 0 ? a.weights_grad[position] + dot : dot;
      });
    }
  });
}
