// See sources.h.
#include "jagged/sources.h"
#include "jagged/resolve_rows.h"
#include "jagged/short_runs.h"

CPU_KERNEL(write_sources, Args) {
  resolve_rows(a, a.rows, a.tile, threads, [](const Args& own, Place at, Run run) LAMBDA_INLINE {
    if (run.source < 0) {
      for (i64 i = 0; i < run.count; ++i) own.out[at.row + i] = own.missing;
    } else if (MAP::kRegular && run.count == 1) {  // Among uneven segments, this branch would be mispredicted.
      own.out[at.row] = run.source;
    } else {
      count_up(own.out + at.row, run.source, run.count, at.end - at.row);
    }
  });
}
