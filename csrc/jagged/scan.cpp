// See scan.h.
#include "common/cpu.h"
#include "jagged/scan.h"

// Scans `terms` on from `sum`, and returns the new sum. The arguments are copies, which the stores cannot alias.
template <class Job>
INLINE u64 scan_terms(const Job job, const Alarm alarm, i64 line, const Span terms, u64 sum) {
  for (i64 i = terms.begin; i < terms.end; ++i) {
    const i64 term = job.load(alarm, line, i);
    job.store(alarm, line, i, sum, term);
    sum += term;
  }
  return sum;
}

template <class Choice>
static u64 scan_span(const Selection<Choice>& job, const Alarm& alarm, i64 line, Span terms, u64 sum) {
  return line ? scan_terms(job, alarm, 1, terms, sum) : scan_terms(job, alarm, 0, terms, sum);
}

// Lengths are small and not negative. Then a sum that fits at the end has fitted all along, and no term needs a check.
static u64 scan_span(const Cumsum& job, const Alarm& alarm, i64 line, Span terms, u64 start) {
  const IN* in = job.in + line * job.size;
  OUT* out = job.out + line * (job.size + (job.form == kComplete));
  u64 sum = start, bits = start | terms.size();
  const auto add = [&](bool inclusive) LAMBDA_INLINE {
#pragma GCC unroll 4
    for (i64 i = terms.begin; i < terms.end; ++i) {
      const u64 term = in[i];
      out[i] = inclusive ? sum + term : sum;
      sum += term, bits |= term;
    }
  };
  job.form == kInclusive ? add(true) : add(false);
  return bits >> 31 == 0 && u64(OUT(sum)) == sum ? sum : scan_terms(job, alarm, line, terms, start);
}

CPU_KERNEL(scan, Args) {
  const i64 tasks = a.lines * a.spans;
  if (tasks * a.span_size < (1 << 14)) threads = 1;
  parallel_for(threads, a.spans > 1 ? tasks : 0, [&](i64 task) {
    const i64 line = task / a.spans;
    const Span terms = a.terms(line, task % a.spans);
    u64 sum = 0;
    for (i64 i = terms.begin; i < terms.end; ++i) sum += a.job.load({}, line, i);
    a.sums[task] = sum;
  });
  parallel_for(threads, tasks, [&](i64 task) {
    const i64 line = task / a.spans, span = task % a.spans;
    u64 sum = 0;
    for (i64 earlier = task - span; earlier < task; ++earlier) sum += a.sums[earlier];
    sum = scan_span(a.job, a.alarm, line, a.terms(line, span), sum);
    if (span == a.spans - 1) a.job.finish(line, sum);
  });
}
