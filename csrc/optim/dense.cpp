// An optimizer's step on many dense parameters on the CPU. A task is what a block takes on CUDA.
#include "common/cpu.h"
#include "common/simd.h"
#include "optim/dense.h"
#include "tbe/apply_rule.h"

CPU_KERNEL(dense_update, DenseArgs) {
  if (a.skips()) return;
  Step steps[kMostParameters];
  i64 work = 0;
  for (int i = 0; i < a.count; ++i) {
    steps[i] = Step::next(a.settings, a.parameters[i].counters, a.factor);
    work += a.parameters[i].size;
  }
  parallel_for(work < 65536 ? 1 : threads, a.parameters[a.count - 1].end_block, [&](i64 block) {
    const int number = a.parameter_of(block);
    const Parameter p = a.parameters[number];
    const Step step = steps[number];
    const Floats limit = Floats{} + float(a.limit);
    const i64 first = a.first_row(number, block), end = first + (kThreads >> p.team_bits);
    for (i64 row = first, at = row * p.dim; row < end && at < p.size; ++row, at += p.dim) {
      float* const states[] = {RULE::kStates > 0 ? p.first_state + at : nullptr,
                               RULE::kStates > 1 ? p.second_state + at : nullptr};
      const auto grad = [&](int column, int lanes) __attribute__((always_inline)) {
        return clamped(step.factor * load(p.grad + at + column, lanes), limit);
      };
      apply_rule<RULE>(step, int(lesser(p.dim, p.size - at)), p.weight + at, states,
                       RULE::kRowState ? p.row_state + row : nullptr, grad, [](Floats w) { return w; });
    }
  });
}
