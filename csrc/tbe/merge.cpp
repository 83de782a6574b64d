// CPU entry point of merge.h.
#include "common/cpu.h"
#include "tbe/merge.h"

CPU_KERNEL(tbe_merge, MergeArgs) {
  constexpr i64 kTask = 4096;
  parallel_for(threads, ceil_div(a.first_size + a.second_size + a.table_count, kTask), [&](i64 task) {
    for (i64 item = task * kTask; item < (task + 1) * kTask; ++item) merge_item(a, item);
  });
}
