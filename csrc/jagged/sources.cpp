// See sources.h.
#include "jagged/sources.h"
#include "jagged/resolve_rows.h"

CPU_KERNEL(write_sources, Args) {
  resolve_rows(a.map, a.fault, a.rows, a.tile, threads, [&](i64 row, Run run) {
    T* const out = a.out + row;
    const i64 first = run.source < 0 ? a.missing : run.source, keep = run.source < 0 ? 0 : -1;
#pragma omp simd
    for (i64 i = 0; i < run.count; ++i) out[i] = first + (i & keep);
  });
}
