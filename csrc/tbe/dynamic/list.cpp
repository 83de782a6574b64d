// CPU entry point of list.h.
#include "tbe/dynamic/list.h"

#include "common/cpu.h"

CPU_KERNEL(dynamic_list, ListArgs) {
  constexpr i64 kTask = 8192;
  u64 before = 0;
  for (int listed = 0; listed <= a.features(); before += a.size_of(listed++)) a.place(listed, before);
  for (i64 table = 0; table < a.layout.table_count; ++table) a.write_segment(table);
  parallel_for(threads, ceil_div(a.lookups.count, kTask), [&](i64 task) { a.write(task * kTask, (task + 1) * kTask, 1); });
}
