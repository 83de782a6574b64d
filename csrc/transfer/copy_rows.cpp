// Masked gather or scatter of rows on the CPU. A scatter is hash-partitioned by target.
// Of duplicate targets, the last wins.
#include "common/cpu.h"
#include "transfer/rows.h"

namespace {

constexpr i64 kTaskBytes = 128 << 10;  // Less is not worth a thread.
constexpr i64 kPrefetchBytes = 256;    // Of a row. The hardware follows on from there.
constexpr int kBatch = 512;
constexpr int kAhead = 8;

struct Move {
  u8* dst;
  const u8* src;
};

template <int Bytes>
void copy_units(const CopyArgs& a, const Move* moves, int size) {
  for (int i = 0; i < size; ++i) {
    for (i64 unit = 0; unit < a.units; ++unit) {
      __builtin_memcpy(moves[i].dst + unit * a.dst.unit_stride, moves[i].src + unit * a.src.unit_stride, Bytes);
    }
  }
}

void copy_batch(const CopyArgs& a, const Move* moves, int size) {
  if (a.units > 1 && a.dst.unit_stride == a.unit_bytes && a.src.unit_stride == a.unit_bytes) {
    const i64 bytes = a.units * a.unit_bytes;
    for (int i = 0; i < size; ++i) {
      const Move& later = moves[lesser(i + kAhead, size - 1)];
      if (a.dst.indexed) prefetch(later.dst, lesser(bytes, kPrefetchBytes));
      if (a.src.indexed) prefetch(later.src, lesser(bytes, kPrefetchBytes));
      __builtin_memcpy(moves[i].dst, moves[i].src, bytes);
    }
    return;
  }
  switch (a.unit_bytes) {
    case 1: return copy_units<1>(a, moves, size);
    case 2: return copy_units<2>(a, moves, size);
    case 4: return copy_units<4>(a, moves, size);
    case 8: return copy_units<8>(a, moves, size);
    default: return copy_units<16>(a, moves, size);
  }
}

// Copies, in order, the rows at positions [begin, end) for whose index `owns` holds.
template <class Owns>
void copy_range(const CopyArgs& a, i64 begin, i64 end, Owns owns) {
  Move moves[kBatch];
  int size = 0;
  for (i64 position = begin; position < end; ++position) {
    const i64 index = a.indices[position];
    if (index < 0) continue;
    if (index >= a.limit) {
      if (owns(index)) report(a.faults, a.first_code + kBadIndex, position, index);
      continue;
    }
    moves[size] = {a.dst.at(a.row_of(position), index, 0), a.src.at(a.row_of(position), index, 0)};
    size += owns(index);
    if (size == kBatch) copy_batch(a, moves, size), size = 0;
  }
  copy_batch(a, moves, size);
}

}  // namespace

CPU_KERNEL(copy_rows, CopyArgs) {
  const i64 count = a.indices.stated_count();
  if (!a.indices.admits(count)) return report(a.faults, a.first_code + kBadCount, a.indices.size, count);

  const i64 tasks = greater<i64>(1, lesser<i64>(threads, count * a.units * a.unit_bytes / kTaskBytes));
  parallel_for(threads, tasks, [&](i64 task) {
    if (a.dst.indexed) {
      // Each target belongs to one task, which meets its duplicates in order. Neighbours share a task and cache lines.
      copy_range(a, 0, count, [&](i64 index) { return i64(u64(scramble(u32(index >> 4))) * tasks >> 32) == task; });
    } else {
      copy_range(a, count * task / tasks, count * (task + 1) / tasks, [](i64) { return true; });
    }
  });
}
