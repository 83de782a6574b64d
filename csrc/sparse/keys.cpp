// See keys.h.
#include "common/cpu.h"
#include "sparse/keys.h"

CPU_KERNEL(measure_keys, Args) {
  const i64 tasks = a.keys + a.selected;
  parallel_for(tasks * a.batch < (1 << 16) || a.batch < 256 ? 1 : threads, tasks, [&](i64 task) {
    const Args own = a;  // A copy, which the stores cannot alias.
    if (task < a.keys) {
      a.sums[task] = own.sum(task, 0, 1);
    } else {
      own.copy(task - a.keys, 0, a.batch, 1);
    }
  });
}
