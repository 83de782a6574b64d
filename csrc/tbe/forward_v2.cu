// Pooled forward, v2: the work is cut by column slice and by lookups, as partition.cuh describes.
#include "tbe/lookup.cuh"
#include "tbe/partition.cuh"

CUDA_KERNEL(tbe_forward_v2, LookupArgs, kThreads, 8) {
  __shared__ float carries[kPerLane][kThreads];
  const Share share = find_share(a, [&](int f) {
    const int dim = a.layout.features[f].dim;
    return RowShape{group_bits(dim), slice_count(dim)};
  });
  const Feature feature = a.layout.features[share.feature];
  for_each_window(a, share, [&](const Window& window) {
    with_vector(feature.dim, [&](auto vector) {
      const Lane<decltype(vector)::kValue> lane(feature.dim, share.slice);
      const auto stream = [&](Range range, Values& sum, auto added, const u32& bag_end) {
        const auto add = [&](u32, const auto& piece, float weight) { sum.add(piece, weight); };
        const auto add_and_tell = [&](u32 position, const auto& piece, float weight) {
          sum.add(piece, weight);
          added(position);
        };
        const auto no_bag_ends = [&](u32 first, u32 count) {
          return !__ballot_sync(kAllLanes, bag_end - first - 1 < count);
        };
        stream_rows(a, feature, lane, range, add_and_tell, no_bag_ends, add);
      };
      const auto store = [&](u32 bag, const Values& sum) {
        store_bag(a, feature, lane, window.first_sample + bag, sum, window.length(bag));
      };
      pool_window<Values, kPerLane>(window, group_bits(feature.dim), carries, stream, store);
    });
  });
}
