// Scatter of packed rows on the CPU, hash-partitioned by target. Nothing is written unless every update is good. Of
// duplicates, the last wins.
#include <stdlib.h>

#include "quantized/host.h"
#include "quantized/update.h"

namespace {

constexpr i64 kTaskBytes = 64 << 10;  // Less is not worth a thread.
constexpr i64 kCheckedInTask = 16384;
constexpr i64 kPrefetchBytes = 256;  // Of a row. The hardware follows on from there.
constexpr int kBatch = 1024, kAhead = 16;

void find_targets(const Description& tables, Target* targets) {
  struct Start {
    i64 buffer, offset, table;
  };
  const Array<Start> starts(tables.count);
  for (i64 t = 0; t < tables.count; ++t) starts[t] = {tables.buffer(t), tables.offsets[t], t};
  qsort(starts.at, tables.count, sizeof(Start), [](const void* left, const void* right) {
    const Start &x = *static_cast<const Start*>(left), &y = *static_cast<const Start*>(right);
    return x.buffer != y.buffer ? int(x.buffer - y.buffer) : (x.offset > y.offset) - (x.offset < y.offset);
  });
  i64 next = 0;
  for (i64 i = tables.count; i-- > 0;) {
    const Start start = starts[i];
    if (i + 1 == tables.count || starts[i + 1].buffer != start.buffer) {
      next = tables.buffer_bytes[start.buffer];
    } else if (starts[i + 1].offset != start.offset) {
      next = starts[i + 1].offset;
    }
    targets[start.table] = tables.target(start.table, next);
  }
}

struct Copy {
  u8* to;
  const u8* from;
  i64 bytes;
};

void copy_batch(const Copy* copies, int size) {
  for (int i = 0; i < size; ++i) {
    const Copy& later = copies[lesser(i + kAhead, size - 1)];
    const i64 reach = lesser(later.bytes, kPrefetchBytes);
    prefetch_to_write(later.to, reach);
    prefetch(later.from, reach);
    __builtin_memcpy(copies[i].to, copies[i].from, copies[i].bytes);
  }
}

}  // namespace

CPU_KERNEL(update_rows, UpdateArgs) {
  const Array<Target> targets(a.tables.count);
  find_targets(a.tables, targets.at);

  // Each row belongs to one task, which meets its duplicates in order. Neighbours share a task, and cache lines.
  const i64 tasks = greater<i64>(1, lesser<i64>(lesser(threads, 255), a.payload_bytes / kTaskBytes));
  const Array<u8> owners(a.count);
  parallel_for(threads, ceil_div(a.count, kCheckedInTask), [&](i64 part) {
    const UpdateArgs own = a;  // Byte stores cannot change a copy, so it stays in registers.
    for (i64 n = part * kCheckedInTask; n < lesser(own.count, (part + 1) * kCheckedInTask); ++n) {
      const Move move = own.move(targets.at, n);
      if (!move.to) return;
      owners[n] = u8(u64(u32(u64(move.to) >> 12) * 0x9e3779b1u) * tasks >> 32);
    }
  });
  if (a.faults->head) return;

  parallel_for(threads, tasks, [&](i64 task) {
    for (i64 n = 0; n < a.count;) {
      i64 mine[kBatch];
      int size = 0;
      for (; n < a.count && size < kBatch; ++n) mine[size] = n, size += owners[n] == task;
      Copy copies[kBatch];
      for (int i = 0; i < size; ++i) {
        const Move move = a.move(targets.at, mine[i]);
        copies[i] = {move.to, move.from, move.bytes};
      }
      copy_batch(copies, size);
    }
  });
}
