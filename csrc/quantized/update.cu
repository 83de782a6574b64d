// Scatter of packed rows on CUDA. Bad updates are skipped. Of duplicates the last wins, whole: each update claims its
// row's address in a lock-free hash table with linear probing, and only the greatest claim is copied.
#include "common/pack.cuh"
#include "quantized/update.h"

struct alignas(16) Slot {
  u64 address;
  u64 claim;  // 1 + the number of the last update of that address.
};

constexpr int kThreads = 256;
constexpr int kSlotBytes = 16, kMoveBytes = 32, kTargetBytes = 40;  // By these the launcher sizes the workspace.
static_assert(sizeof(Slot) == kSlotBytes && sizeof(Move) == kMoveBytes && sizeof(Target) == kTargetBytes);

struct Args {
  UpdateArgs update;
  Target* targets;
  Slot* slots;  // At most half full.
  i64 slot_bits;
  Move* moves;
  i64* own_slots;  // Of each update.
  i64 group_bits;  // An update is copied by 2^group_bits lanes.
};

INLINE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// A warp for each table, and a thread for each slot.
CUDA_KERNEL(update_prepare, Args, kThreads, 4) {
  if (thread_number() >> a.slot_bits == 0) a.slots[thread_number()] = {0, 0};
  const Description& tables = a.update.tables;
  const i64 table = thread_number() / kWarp;
  if (table >= tables.count) return;
  i64 next = tables.buffer_bytes[tables.buffer(table)];
  for (i64 other = lane_id(); other < tables.count; other += kWarp) {
    const i64 offset = tables.offsets[other];
    if (tables.buffer(other) == tables.buffer(table) && offset > tables.offsets[table]) next = lesser(next, offset);
  }
  const Target target = tables.target(table, warp_reduce(next, 1, kWarp, [](i64 x, i64 y) { return lesser(x, y); }));
  if (lane_id() == 0) a.targets[table] = target;
}

CUDA_KERNEL(update_claim, Args, kThreads, 4) {
  const i64 n = thread_number();
  if (n >= a.update.count) return;
  const Move move = a.moves[n] = a.update.move(a.targets, n);
  const u64 address = u64(move.to);
  u64 slot = address * 0x9e3779b97f4a7c15ull >> (64 - a.slot_bits);
  if (address) {
    for (u64 held; (held = atomicCAS(&a.slots[slot].address, 0ull, address)) && held != address;) {
      slot = (slot + 1) & ((1ull << a.slot_bits) - 1);
    }
    atomicMax(&a.slots[slot].claim, u64(n + 1));
  }
  a.own_slots[n] = slot;
}

template <int Bytes>
INLINE void copy_units(const Move& move, int member, int group) {
  using Unit = typename Word<Bytes>::Type;
  for (i64 at = member * Bytes; at < move.bytes; at += group * Bytes) {
    const Unit unit = __ldg(reinterpret_cast<const Unit*>(move.from + at));
    *reinterpret_cast<Unit*>(move.to + at) = unit;
    if (move.cache) *reinterpret_cast<Unit*>(move.cache + at) = unit;
  }
}

CUDA_KERNEL(update_copy, Args, kThreads, 8) {
  const i64 n = thread_number() >> a.group_bits;
  if (n >= a.update.count) return;
  const Move move = a.moves[n];
  if (a.slots[a.own_slots[n]].claim != u64(n + 1)) return;
  const int group = 1 << a.group_bits, member = threadIdx.x & (group - 1);
  const u64 alignment = u64(move.to) | u64(move.from) | u64(move.cache) | move.bytes;
  if (alignment % 16 == 0) return copy_units<16>(move, member, group);
  if (alignment % 4 == 0) return copy_units<4>(move, member, group);
  copy_units<1>(move, member, group);
}
