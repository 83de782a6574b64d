// The gradient of per-sample weights: each row's dot product with the gradient of its bag. A lane group per bag.
#include "tbe/lookup.cuh"

CUDA_KERNEL(tbe_weights_grad, LookupArgs, kThreads, 6) {
  const OwnBag bag(a);
  const int group = 1 << bag.shape.bits;
  const float factor = pooling_factor<MEAN>(bag.range.size());
  bag.for_each_slice(a, [&](const auto& reader, int slice) {
    const auto& lane = reader.lane;
    const int vector = kPerLane / lane.kVectors;
    Values grad;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      if (bag.exists && lane.holds(e / vector)) grad.at[e] = to_float(bag.output[lane.column(e / vector) + e % vector]);
    }
    stream_rows(a.lookups, reader, bag.range, [&](u32 first, const auto& pieces, auto) {
#pragma unroll
      for (int k = 0; k < reader.kDepth; ++k) {
        float dot = 0;
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) dot += grad.at[e] * pieces[k][e];
        dot = factor * warp_sum(dot, 1, group);
        if (first + k >= bag.range.end || lane_id() % group != 0) continue;
        a.weights_grad[first + k] = slice > 0 ? a.weights_grad[first + k] + dot : dot;
      }
    });
  });
}
