// Puts the row cache's moves in the order that a sort of their keys has found.
#include "common/cuda.cuh"
#include "tbe/sorted.h"

constexpr int kThreads = 256;

struct OrderArgs {
  const Entry* order;
  const u64* span;
  const i64 *rows, *slots;
  i64 *sorted_rows, *sorted_slots;
};

CUDA_KERNEL(tbe_cache_order, OrderArgs, kThreads, 4) {
  for (u64 i = u64(blockIdx.x) * kThreads + threadIdx.x; i < a.span[1]; i += u64(gridDim.x) * kThreads) {
    a.sorted_rows[i] = a.rows[a.order[i].source], a.sorted_slots[i] = a.slots[a.order[i].source];
  }
}
