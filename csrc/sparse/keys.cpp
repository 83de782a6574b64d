// See keys.h.
#include "sparse/keys.h"
#include "sparse/segments.h"

CPU_KERNEL(measure_keys, Args) {
  const i64 rows = a.keys + a.selected;
  for_segments(a, rows, rows * a.batch, threads, [](const Args& own, i64 first, i64 end) {
    for (i64 row = first; row < end; ++row) {
      if (row < own.keys) {
        own.sums[row] = own.sum(row, 0, 1);
      } else {
        own.copy(row - own.keys, 0, own.batch, 1);
      }
    }
  });
}
