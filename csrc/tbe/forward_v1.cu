// Pooled forward, v1: a lane group per bag. It has no set-up, and adds up each bag in the order of its lookups.
#include "tbe/lookup.cuh"

CUDA_KERNEL(tbe_forward_v1, LookupArgs, kBagThreads, 8) {
  const OwnBag bag(a);
  with_vector(bag.feature.dim, [&](auto vector) {
    constexpr int V = decltype(vector)::kValue;
    for (int slice = 0; slice < slice_count(bag.feature.dim); ++slice) {
      const Lane<V> lane(bag.feature.dim, slice);
      Values sum;
      stream_rows(a, bag.feature, lane, bag.range,
                  [&](u32, const auto& piece, float weight) { sum.add(piece, weight); });
      if (bag.exists) store_bag(a, bag.feature, lane, bag.sample, sum, bag.range.size());
    }
  });
}
