// Flags the rows of a sorted batch on the CPU.
#include "common/cpu.h"
#include "tbe/mark.h"

CPU_KERNEL(mark_rows, MarkArgs) {
  parallel_for(a.count < 32768 ? 1 : threads, a.layout.table_count, [&](i64 table) {
    const Segment segment = a.segments[table];
    const i64 end = lesser(a.count, i64(segment.start) + segment.count);
    for (i64 entry = segment.start; entry < end; ++entry) mark(a, table, entry);
  });
}
