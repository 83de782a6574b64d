// Forward without pooling. The work is cut by lookup, never by bag: a warp copies `a.split` (1 to 32) rows.
#include "tbe/lookup.cuh"

CUDA_KERNEL(tbe_forward_unpooled, LookupArgs, kBagThreads, 8) {
  const auto& lookups = a.lookups;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, features = a.layout.feature_count;
  for (i64 bag = thread; bag < features * lookups.batch; bag += i64(gridDim.x) * blockDim.x) lookups.bag(bag);

  const i64 first = thread / kWarp * a.split, position = first + lane_id();
  const int count = int(lesser(a.split, lookups.count - first)), dim = int(a.layout.width);
  u64 source = 0;  // A lookup that is in no bag, is padding or is bad gives zeros.
  int fresh_table = -1;
  if (lane_id() < count) {
    const i64 id = __ldg(lookups.ids + position);
    const i64 next =
        first_true<i64>(0, features + 1, [&](i64 f) { return lookups.offsets[f * lookups.batch] > position; });
    if (next > 0 && next <= features) {
      const Feature feature = a.layout.features[next - 1];
      if (FRESH && id == kFresh) fresh_table = feature.table;
      const u32 row = fresh_table >= 0 ? kNoRow : lookups.row(id, u32(position), feature);
      if (row != kNoRow) source = reinterpret_cast<u64>(a.row_at(feature, a.place_of(feature, row)));
    }
  }

  with_vector(dim, [&](auto vector) {
    constexpr int V = decltype(vector)::kValue, kDepth = kDepthFor<V>;
    const int groups = kWarp >> group_bits(dim), group = lane_id() >> group_bits(dim);
    for (int done = 0; done < count; done += groups * kDepth) {
      for (int slice = 0; slice < slice_count(dim); ++slice) {
        const Lane<V> lane(dim, slice);
        Fragment<WEIGHT, V> pieces[kDepth];
#pragma unroll
        for (int k = 0; k < kDepth; ++k) {
          const int item = done + k * groups + group;
          const WEIGHT* from = reinterpret_cast<const WEIGHT*>(from_lane(source, item % kWarp));
          pieces[k].template load<Access::kReadOnly>(from, lane, item < count && from != nullptr);
        }
#pragma unroll
        for (int k = 0; k < kDepth; ++k) {
          const int item = done + k * groups + group;
#if FRESH
          const int table = from_lane(fresh_table, item % kWarp);
          if (item < count && table >= 0) make_row(pieces[k], a.initial(table, u32(first + item)), lane);
#endif
          Values row;
          row.set(pieces[k]);
          if (item < count) row.store<Access::kStream>(a.output + (first + item) * dim, lane);
        }
      }
    }
  });
}
