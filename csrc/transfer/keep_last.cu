// Masks all but the last occurrence of each index, by a lock-free hash table with linear probing. Its memory grows with
// the indices and not with the rows.
#include "common/cuda.cuh"
#include "transfer/rows.h"

struct KeepLastArgs {
  IndexList indices;
  u64* slots;  // A zeroed hash table, at most half full. An entry is 1 + the last position of an index.
  i64 slot_bits;
  INDEX* kept;
};

INLINE u64 first_slot(const KeepLastArgs& a, i64 index) {
  return u64(index) * 0x9e3779b97f4a7c15ull >> (64 - a.slot_bits);
}

INLINE u64 next_slot(const KeepLastArgs& a, u64 slot) { return (slot + 1) & ((1ull << a.slot_bits) - 1); }

// Calls `body(position, index)` below the count. A bad count is left for the copy to report.
template <class Body>
INLINE void for_each_index(const IndexList& indices, Body body) {
  const i64 count = indices.stated_count();
  if (!indices.admits(count)) return;
  const i64 threads = i64(gridDim.x) * blockDim.x;
  for (i64 position = i64(blockIdx.x) * blockDim.x + threadIdx.x; position < count; position += threads) {
    body(position, indices[position]);
  }
}

CUDA_KERNEL(claim_rows, KeepLastArgs, kMostThreads, 1) {
  for_each_index(a.indices, [&](i64 position, i64 index) {
    if (index < 0) return;
    const u64 claim = position + 1;
    for (u64 slot = first_slot(a, index);; slot = next_slot(a, slot)) {
      const u64 holder = atomicCAS(a.slots + slot, 0ull, claim);
      if (holder == 0) return;
      if (a.indices[holder - 1] == index) {
        atomicMax(a.slots + slot, claim);
        return;
      }
    }
  });
}

CUDA_KERNEL(keep_last, KeepLastArgs, kMostThreads, 1) {
  for_each_index(a.indices, [&](i64 position, i64 index) {
    u64 holder = 0;
    if (index >= 0) {
      u64 slot = first_slot(a, index);
      while ((holder = a.slots[slot]) != 0 && a.indices[holder - 1] != index) slot = next_slot(a, slot);
    }
    a.kept[position] = holder == u64(position + 1) ? INDEX(index) : INDEX(-1);
  });
}
