// See scan.h.
#include "common/cpu.h"
#include "jagged/scan.h"

CPU_KERNEL(scan, Args) {
  const i64 tasks = a.lines * a.spans;
  if (tasks * a.span_size < (1 << 16)) threads = 1;
  parallel_for(threads, a.spans > 1 ? tasks : 0, [&](i64 task) {
    const i64 line = task / a.spans;
    const Span terms = a.terms(line, task % a.spans);
    u64 sum = 0;
    for (i64 i = terms.begin; i < terms.end; ++i) sum += a.job.load({}, line, i);
    a.sums[task] = sum;
  });
  parallel_for(threads, tasks, [&](i64 task) {
    const JOB job = a.job;  // A copy, which the stores cannot alias.
    const i64 line = task / a.spans, span = task % a.spans;
    const Span terms = a.terms(line, span);
    u64 sum = 0;
    for (i64 earlier = task - span; earlier < task; ++earlier) sum += a.sums[earlier];
    for (i64 i = terms.begin; i < terms.end; ++i) {
      const i64 term = job.load(a.alarm, line, i);
      job.store(a.alarm, line, i, sum, term);
      sum += term;
    }
    if (span == a.spans - 1) job.finish(line, sum);
  });
}
