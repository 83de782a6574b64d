// See sums.h.
#include <type_traits>

#include "sparse/segments.h"
#include "sparse/sums.h"

CPU_KERNEL(sum_segments, SumArgs) {
  a.offsets.check(a.fault, 0, 1);
  for_segments(a, a.offsets.segments, a.offsets.limit * a.scale, threads, [](const SumArgs& own, i64 first, i64 end) {
    for (i64 s = first; s < end; ++s) {
      const Span span = own.offsets.span(s);
      std::conditional_t<sizeof(VALUE) == 8, u64, u32> total = 0;
#pragma omp simd reduction(+ : total)
      for (i64 i = span.begin * own.scale; i < span.end * own.scale; ++i) total += own.values[i];
      own.out[s] = total;
    }
  });
}
