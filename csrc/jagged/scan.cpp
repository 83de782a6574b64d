// See scan.h.
#include "common/cpu.h"
#include "jagged/scan.h"
#include "jagged/specialised.h"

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

// Scans with no checks, and returns whether the terms were small and not negative, as lengths are. Then a sum that is
// within a limit at the end has been so all along.
template <bool Inclusive, class Out>
INLINE bool scan_small(Out* out, const IN* in, const Span terms, u64& sum) {
  u64 bits = sum | terms.size();
#pragma GCC unroll 4
  for (i64 i = terms.begin; i < terms.end; ++i) {
    const u64 term = in[i];
    out[i] = Inclusive ? sum + term : sum;
    sum += term, bits |= term;
  }
  return bits >> 31 == 0;
}

template <class Choice>
static u64 scan_span(const Selection<Choice> job, const Alarm& alarm, i64 line, Span terms, u64 start) {
  if (line) {
    const auto scan = [&]() LAMBDA_INLINE { return scan_terms(job, alarm, 1, terms, start); };
    if constexpr (kSame<Choice, Segments>) return specialised(job.choice.picks, job.choice.starts.bytes == 0, scan);
    return scan();
  }
  u64 sum = start;
  const bool small = scan_small<false>(job.offsets, job.lengths, terms, sum);
  return small && i64(sum) <= job.rows ? sum : scan_terms(job, alarm, 0, terms, start);
}

static u64 scan_span(const Cumsum& job, const Alarm& alarm, i64 line, Span terms, u64 start) {
  const IN* in = job.in + line * job.size;
  OUT* out = job.out + line * (job.size + (job.form == kComplete));
  u64 sum = start;
  const bool small =
      job.form == kInclusive ? scan_small<true>(out, in, terms, sum) : scan_small<false>(out, in, terms, sum);
  return small && u64(OUT(sum)) == sum ? sum : scan_terms(job, alarm, line, terms, start);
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
