// The optimizer step over sorted entries on the CPU. One thread sums all the entries of a row, in order, so the result
// does not depend on the number of threads.
#include <memory>
#include <vector>

#include "tbe/apply_rule.h"
#include "tbe/rows.h"
#include "tbe/update.h"

namespace {

using R = RULE;

// A hot row's terms are summed this many at a time, since one running sum would lose digits as it grew.
constexpr u32 kTermsInSum = 256;

// Some of a table's entries, from the first of one row to the last of another.
struct Task {
  i64 table;
  u32 begin, end;
};

// Applies the rule to one row, whose summed gradient is `grad`.
INLINE void update_row(const Update& u, const Step& step, const Table& table, u32 entry, const float* grad) {
  const u32 number = u.sorted.entries[entry].row;
  const RowData data = u.data_of(table, number, entry);
  data.mark_changed();
  StochasticRounder<Floats, Words> round_at_random(step, table.first_row + number, lane_numbers());
  apply_rule<R>(
      step, table.dim, data.weight, data.states, data.row_state,
      [&](int column, int lanes) LAMBDA_INLINE { return load(grad + column, lanes); },
      [&](Floats w) LAMBDA_INLINE { return STOCHASTIC ? round_at_random(w) : w; });
}

// The runs of equal rows among some entries. Listed beforehand, they cost one mispredicted branch each.
struct Runs {
  static constexpr u32 kMost = 1024;
  u32 count = 0, starts[kMost + 1];

  // As many as fit, from `begin` on.
  INLINE Runs(const Entry* entries, u32 begin, u32 end) {
    starts[0] = begin;
    for (u32 entry = begin + 1; entry < end && count < kMost; ++entry) {
      prefetch_stream(entries + entry);
      starts[count + 1] = entry;
      count += entries[entry].row != entries[entry - 1].row;
    }
    if (count < kMost) starts[++count] = end;
  }
};

// The arguments are copies, which the stores cannot alias.
void run_task(const Update u, const Step step, const Task task, float* grad) {
  const Table table = u.layout.tables[task.table];
  const Entry* entries = u.sorted.entries;
  const auto gradient = [&](u32 entry) LAMBDA_INLINE {
    return u.grad + gradient_place<i64>(u.layout, POOLED, entries[entry].source, u.grad_stride);
  };
  const u32 ahead = rows_ahead(table.dim * (sizeof(WEIGHT) + R::kStates * sizeof(float)));
  const u32 terms_ahead = rows_ahead(2 * table.dim * sizeof(GRAD));
  const auto prefetch_run = [&](u32 entry) LAMBDA_INLINE {
    if (!R::kUpdates) return;
    const RowData data = u.data_of(table, entries[entry].row, entry);
    prefetch_row(data.weight, table.dim * sizeof(WEIGHT));
    for (int s = 0; s < R::kStates; ++s) prefetch_row(data.states[s], table.dim * sizeof(float));
    if (R::kRowState) prefetch(data.row_state, 1);
  };
  // Sums one block of columns over a run.
  const auto sum_run = [&](u32 begin, u32 end, int column, const auto& zeros) LAMBDA_INLINE {
    for (u32 entry = begin; entry < end;) {
      auto sums = zeros.zeroed();
      const u32 first = entry, stop = entry + lesser(end - entry, kTermsInSum);
      do {
        if (entry + terms_ahead < task.end) zeros.prefetch(gradient(entry + terms_ahead) + column);
        if (SCALED) prefetch_stream(u.sorted.scales + entry);
        sums.add(gradient(entry) + column, SCALED ? u.sorted.scales[entry] : 1.0f);
      } while (++entry < stop);
      sums.tail = kLanes;  // The buffer is padded, and whole vectors forward from store to load.
      if (first != begin) sums.add(grad + column, 1.0f);
      sums.store_times(grad + column, entry < end ? 1.0f : step.factor);
    }
  };

  const int last = (table.dim - 1) / kBlock * kBlock;
  for (u32 begin = task.begin; begin < task.end;) {
    const Runs runs(entries, begin, task.end);
    for (u32 run = 0; run < lesser(ahead, runs.count); ++run) prefetch_run(runs.starts[run]);
    with_sums(table.dim - last, [&](auto zeros) LAMBDA_INLINE {
      for (u32 run = 0; run < runs.count; ++run) {
        if (run + ahead < runs.count) prefetch_run(runs.starts[run + ahead]);
        const u32 first = runs.starts[run], end = runs.starts[run + 1];
        for (int column = 0; column < last; column += kBlock) sum_run(first, end, column, Sums<kBlockVectors>(kBlock));
        sum_run(first, end, last, zeros);
        update_row(u, step, table, first, grad);
      }
    });
    begin = runs.starts[runs.count];
  }
}

}  // namespace

CPU_KERNEL(tbe_update, Update) {
  i64 work = 0, widest = 0;
  const auto cost = [&](i64 t) { return a.layout.tables[t].dim + 64; };
  for (i64 t = 0; t < a.layout.table_count; ++t) {
    work += a.sorted.segments[t].count * cost(t);
    widest = greater<i64>(widest, a.layout.tables[t].dim);
  }
  if (work < 65536) threads = 1;

  std::vector<Task> tasks;
  for (i64 t = 0; t < a.layout.table_count; ++t) {
    const u32 each = u32(work / (8 * threads * cost(t))) + 1,
              end = a.sorted.segments[t].start + a.sorted.segments[t].count;
    for (u32 begin = a.sorted.segments[t].start; begin < end; begin = tasks.back().end) {
      const u32 last = begin + lesser(each, end - begin) - 1, row = a.sorted.entries[last].row;
      tasks.push_back({t, begin, first_true(last, end, [&](u32 i) { return a.sorted.entries[i].row != row; })});
    }
  }
  const i64 vectors = ceil_div<i64>(widest, kLanes) + 4;  // The margin keeps threads off each other's cache lines.
  const std::unique_ptr<Floats[]> buffers(new Floats[vectors * threads]);
  const Step step = Step::next(a.settings, a.counters, a.factor);
  i64 next = 0;
  parallel_for(threads, threads, [&](i64 worker) {
    for (u64 task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks.size();) {
      float* buffer = reinterpret_cast<float*>(&buffers[worker * vectors]);
      run_task(a, a.step_for(step, tasks[task].table), tasks[task], buffer);
    }
  });
}
