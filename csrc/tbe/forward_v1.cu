// Pooled forward, v1: a lane group per bag. It has no set-up, and adds up each bag in the order of its lookups.
#include "tbe/lookup.cuh"

CUDA_KERNEL(tbe_forward_v1, LookupArgs, kThreads, 8) {
  const OwnBag bag(a);
  bag.for_each_slice(a, [&](const auto& reader, int) {
    Values sum;
    stream_rows(a.lookups, reader, bag.range, [&](u32, const auto& pieces, auto weight) {
#pragma unroll
      for (int k = 0; k < reader.kDepth; ++k) sum.add(pieces[k], weight(k));
    });
    if (bag.exists) reader.store(bag.output, sum, pooling_factor<MEAN>(bag.range.size()));
  });
}
