// See sums.h.
#include <cstring>
#include <type_traits>

#include "sparse/segments.h"
#include "sparse/sums.h"

// Wraps on overflow. For an `omp simd` reduction, GCC would add up the lanes in a loop through memory.
INLINE VALUE sum(const VALUE* values, i64 count) {
  using Unsigned = std::make_unsigned_t<VALUE>;
  typedef Unsigned Vector __attribute__((vector_size(32)));
  constexpr int kInVector = 32 / sizeof(VALUE);
  const i64 whole = count / kInVector * kInVector;
  Vector sums{}, part;
#pragma GCC unroll 4
  for (i64 i = 0; i < whole; i += kInVector) std::memcpy(&part, values + i, sizeof part), sums += part;
  Unsigned total = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kInVector; ++i) total += sums[i];
  for (i64 i = whole; i < count; ++i) total += values[i];
  return total;
}

CPU_KERNEL(sum_segments, SumArgs) {
  a.offsets.check(a.fault, 0, 1);
  for_segments(a, a.offsets.segments, a.offsets.limit * a.scale, threads, [](const SumArgs& own, i64 first, i64 end) {
    for (i64 s = first; s < end; ++s) {
      const Span span = own.offsets.span(s);
      own.out[s] = sum(own.values + span.begin * own.scale, span.size() * own.scale);
    }
  });
}
