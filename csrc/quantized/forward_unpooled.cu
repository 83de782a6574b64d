// Gather of packed rows, without pooling. The work is cut by lookup, never by bag: a group of 2^`a.split` lanes
// decodes kRun rows.
#include "quantized/lanes.cuh"

constexpr int kThreads = 128;
constexpr int kRun = 4;

// Decodes the lookups [begin, end), at most kRun, which belong to one feature, or, unless `in_bags`, to none.
template <int Kind>
INLINE void decode_rows(const LookupArgs& a, int number, bool in_bags, u32 begin, u32 end) {
  const Feature feature = a.layout.features[number];
  const Storage storage = a.storage[number];
  u32 rows[kRun];
#pragma unroll
  for (int k = 0; k < kRun; ++k) {
    const i64 id = in_bags && begin + k < end ? __ldg(a.lookups.ids + begin + k) : -1;
    rows[k] = a.lookups.row(id, begin + k, feature);
  }
  for (int slice = 0; slice < storage.slices; ++slice) {
    const Lane<Kind> lane(a.weight, storage, feature.dim, int(a.split), slice);
    Fragment<Kind> fragments[kRun];
#pragma unroll
    for (int k = 0; k < kRun; ++k) fragments[k].load(lane, rows[k]);
#pragma unroll
    for (int k = 0; k < kRun; ++k) {
      Sum<Kind> row;
      row.add(fragments[k], 1.0f);
      if (begin + k < end) row.store(a.output + u64(begin + k) * u32(feature.dim), lane, 1.0f);
    }
  }
}

CUDA_KERNEL(quantized_forward_unpooled, LookupArgs, kThreads, 6) {
  const auto& lookups = a.lookups;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, features = a.layout.feature_count;
  for (i64 bag = thread; bag < features * lookups.batch; bag += i64(gridDim.x) * blockDim.x) lookups.bag(bag);

  const i64 first = (thread >> a.split) * kRun, end = lesser(first + kRun, lookups.count);
  for (i64 position = first; position < end;) {
    const auto starts_later = [&](i64 f) { return lookups.offsets[f * lookups.batch] > position; };
    const i64 next = first_true<i64>(0, features + 1, starts_later);
    const bool in_bags = next > 0 && next <= features;
    const i64 stop = next <= features ? lesser<i64>(end, lookups.offsets[next * lookups.batch]) : end;
    const int number = in_bags ? int(next - 1) : 0;
    with_number<KINDS>(a.storage[number].kind, [&](auto kind) {
      decode_rows<decltype(kind)::kValue>(a, number, in_bags, u32(position), u32(stop));
    });
    position = stop;
  }
}
