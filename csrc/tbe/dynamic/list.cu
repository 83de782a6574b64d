// CUDA entry points of list.h. One block places the features, and then each warp writes a run of entries.
#include "common/cuda.cuh"
#include "tbe/dynamic/list.h"

constexpr int kThreads = 256, kItems = 8;

CUDA_KERNEL(dynamic_list_place, ListArgs, kThreads, 1) {
  u64 taken = 0, added;
  for (int base = 0; base <= a.features(); base += kThreads) {
    const int listed = base + threadIdx.x;
    const u64 before = taken + block_prefix_sum<kThreads>(a.size_of(listed), added);
    if (listed <= a.features()) a.place(listed, before);
    taken += added;
  }
  __syncthreads();
  for (i64 table = threadIdx.x; table < a.layout.table_count; table += kThreads) a.write_segment(table);
}

CUDA_KERNEL(dynamic_list, ListArgs, kThreads, 6) {
  const u32 first = (blockIdx.x * kThreads + warp_id() * kWarp) * kItems;
  a.write(first + lane_id(), first + kWarp * kItems, kWarp);
}
