// CUDA entry point of find.h: a thread for each lookup.
#include "common/cuda.cuh"
#include "tbe/dynamic/find.h"

constexpr int kThreads = 256;

CUDA_KERNEL(dynamic_find, FindArgs, kThreads, 6) {
  const i64 position = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (position >= a.lookups.count) return;
  const i64 id = __ldcs(a.lookups.ids + position);
  const int number = a.lookups.feature_at(a.layout, u32(position));
  if (number < 0) return a.write(position, -1, -1);
  const Feature& feature = a.layout.features[number];
  a.find(position, id, feature, a.maps.of(feature.table));
}
