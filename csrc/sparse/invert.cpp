// See invert.h.
#include <cstring>

#include "common/cpu.h"
#include "sparse/invert.h"

// Scatters with no loads. If every entry gets a value, none was named twice.
static bool invert_if_valid(INDEX* out, const INDEX* permute, i64 count) {
  std::memset(out, 0xff, count * sizeof(INDEX));
#pragma GCC unroll 4
  for (i64 i = 0; i < count; ++i) {
    const u64 target = permute[i];
    if (target >= u64(count)) return false;
    out[target] = INDEX(i);
  }
  INDEX signs = 0;
#pragma omp simd reduction(| : signs)
  for (i64 i = 0; i < count; ++i) signs |= out[i];
  return signs >= 0;
}

CPU_KERNEL(invert, InvertArgs) {
  if (a.count == 0 || invert_if_valid(a.out, a.permute, a.count)) return;
  const InvertArgs own = a;
  for (i64 i = 0; i < own.count; ++i) own.out[i] = -1;
  for (i64 i = 0; i < own.count; ++i) {
    own.invert(i, [](INDEX* address, INDEX value) {
      const INDEX before = *address;
      *address = value;
      return before;
    });
  }
}
