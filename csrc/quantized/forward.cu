// Pooled forward over packed rows: a gather and a segmented reduction. The work is cut as tbe/partition.cuh describes.
#include "quantized/lanes.cuh"
#include "tbe/partition.cuh"

// Adds the rows of a lane group's `range` of lookups to `sum`, and calls `added(position)` after each. The whole warp
// calls it, with a range per group.
template <int Kind, class Added>
INLINE void stream_rows(const LookupArgs& a, const Feature& feature, const Storage& storage,
                        const Lane<Kind>& lane, Range range, Sum<Kind>& sum, Added added) {
  constexpr int kDepth = Lane<Kind>::kDepth;
  const int group = 1 << storage.group_bits, member = lane_id() & (group - 1);
  const u32 longest = warp_max(range.size());
  for (u32 done = 0; done < longest; done += group * kDepth) {
    // Each lane fetches and checks kDepth ids; then the group works through them, lane by lane.
    const u32 mine = range.begin + done + member * kDepth;
    INDEX ids[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) ids[k] = mine + k < range.end ? __ldg(a.lookups.ids + mine + k) : -1;
    u32 rows[kDepth];
    float weights[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (WEIGHTED) weights[k] = mine + k < range.end ? __ldg(a.lookups.weights + mine + k) : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      rows[k] = a.lookups.row(ids[k], mine + k, feature);
      if (WEIGHTED && rows[k] == kNoRow) weights[k] = 0.0f;
    }
    sum.settled();
    const int turns = lesser<u32>(group, ceil_div<u32>(longest - done, kDepth));
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      Fragment<Kind> fragments[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        fragments[k].load(lane, __shfl_sync(kAllLanes, rows[k], turn, group));
      }
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const u32 position = range.begin + done + turn * kDepth + k;
        const float weight = WEIGHTED ? __shfl_sync(kAllLanes, weights[k], turn, group) : 1.0f;
        if (position >= range.end) continue;  // The branch also keeps all the loads ahead of the first use.
        sum.add(fragments[k], weight);
        added(position);
      }
    }
  }
}

CUDA_KERNEL(quantized_forward, LookupArgs, kThreads, 8) {
  __shared__ float carries[kMostColumns][kThreads];
  const Share share = find_share(a, [&](int f) { return RowShape{a.storage[f].group_bits, a.storage[f].slices}; });
  const Feature feature = a.layout.features[share.feature];
  const Storage storage = a.storage[share.feature];
  for_each_window(a, share, [&](const Window& window) {
    with_number<KINDS>(storage.kind, [&](auto kind) {
      constexpr int kKind = decltype(kind)::kValue;
      const Lane<kKind> lane(a.weight, storage, feature.dim, storage.group_bits, share.slice);
      OUTPUT* output = a.output + u64(window.first_sample) * u32(a.layout.width) + feature.column;
      const auto stream = [&](Range range, Sum<kKind>& sum, auto added, const u32&) {
        stream_rows(a, feature, storage, lane, range, sum, added);
      };
      const auto store = [&](u32 bag, const Sum<kKind>& sum) {
        sum.store(output + u64(bag) * u32(a.layout.width), lane, pooling_factor(window.length(bag)));
      };
      pool_window<Sum<kKind>, Lane<kKind>::kColumns>(window, storage.group_bits, carries, stream, store);
    });
  });
}
