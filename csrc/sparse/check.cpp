// See check.h.
#include "common/cpu.h"
#include "sparse/check.h"

CPU_KERNEL(check_indices, CheckArgs) {
  constexpr i64 kGrain = 1 << 16;
  parallel_for(threads, ceil_div(a.count, kGrain), [&](i64 task) {
    const CheckArgs own = a;  // A copy, which the stores cannot alias.
    for (i64 i = task * kGrain; i < lesser((task + 1) * kGrain, own.count); ++i) own.check(i);
  });
}
