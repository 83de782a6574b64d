// Merges two sorted gradients on the CPU, in one pass: see merge.h for the arguments. A task has some of the first's
// entries, and those of the second that come among them.
#include <vector>

#include "common/cpu.h"
#include "tbe/merge.h"

namespace {

struct Task {
  Range first, second;
};

// `a` is a copy, which the stores cannot alias.
void merge(const MergeArgs a, const Task task) {
  const Item *first = items_of(a.first), *second = items_of(a.second);
  u32 i = task.first.begin, j = task.second.begin;
  const auto take = [&](bool later) LAMBDA_INLINE {
    Item item = *(later ? second + j : first + i);
    item.source += later ? u32(a.source_shift) : 0;
    items_of(a.merged)[i + j] = item;
    if (a.merged.scales) {
      const float* scales = later ? a.second.scales : a.first.scales;
      a.merged.scales[i + j] = scales ? scales[later ? j : i] : 1.0f;
    }
    i += !later, j += later;
  };
  while (!RAW && i < task.first.end && j < task.second.end) take(second[j].row < first[i].row);
  while (i < task.first.end) take(false);
  while (j < task.second.end) take(true);
}

}  // namespace

CPU_KERNEL(tbe_merge, MergeArgs) {
  constexpr u32 kInTask = 8192;
  std::vector<Task> tasks;
  for (i64 table = 0; table < a.table_count; ++table) {
    const Segment x = a.first.segments[table], y = a.second.segments[table];
    a.merged.segments[table] = {x.start + y.start, x.count + y.count};
    Task rest{{x.start, x.start + x.count}, {y.start, y.start + y.count}};
    while (!RAW && rest.first.size() > kInTask) {
      const u32 i = rest.first.begin + kInTask, row = a.first.entries[i].row;
      const auto follows = [&](u32 k) { return a.second.entries[k].row >= row; };
      const u32 j = first_true(rest.second.begin, rest.second.end, follows);
      tasks.push_back({{rest.first.begin, i}, {rest.second.begin, j}});
      rest.first.begin = i, rest.second.begin = j;
    }
    tasks.push_back(rest);
  }
  parallel_for(a.first_size + a.second_size < kInTask ? 1 : threads, tasks.size(), [&](i64 t) { merge(a, tasks[t]); });
}
