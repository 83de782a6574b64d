// See select.h. A task is an equal share of a matrix's indices.
#include "sparse/select.h"

#include <cstring>

#include "common/cpu.h"

constexpr int kTaskBytes = 1 << 16, kRowsAhead = 8, kPrefetchedBytes = 256;

CPU_KERNEL(select_rows, SelectArgs) {
  i64 bytes = 0;
  for (int n = 0; n < a.count; ++n) bytes += a.matrices[n].count * (a.matrices[n].row_bytes + 8);
  parallel_for(bytes < 4 * kTaskBytes ? 1 : threads, a.first_task(a.count), [&](i64 task) {
    const int n = a.owner(task);
    const Matrix m = a.matrices[n];
    const i64 share = ceil_div(m.count, m.end_task - a.first_task(n)), begin = (task - a.first_task(n)) * share;
    const i64 end = lesser(begin + share, m.count), prefetched = lesser<i64>(m.row_bytes, kPrefetchedBytes);
    for (i64 i = begin; i < end; ++i) {
      const u64 ahead = m.indices[lesser(i + kRowsAhead, end - 1)];
      if (ahead < u64(m.rows)) prefetch(m.source + ahead * m.stride, prefetched);
      const u8* row = m.row(i, true, a.fault);
      if (m.row_bytes > 0) std::memcpy(m.out + i * m.row_bytes, row, m.row_bytes);
    }
  });
}
