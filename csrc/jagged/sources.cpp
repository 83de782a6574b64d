// See sources.h.
#include "jagged/sources.h"
#include "jagged/walk.h"

CPU_KERNEL(write_sources, Args) {
  walk(a.map, a.fault, a.rows, a.tile, threads, [&](i64 row, Run run) {
    for (i64 i = 0; i < run.count; ++i) a.out[row + i] = run.source < 0 ? a.missing : run.source + i;
  });
}
