// The CPU kernels that read rows: pooled and unpooled forward, and the gradient of per-sample weights.
#include "tbe/dynamic/initial_lanes.h"
#include "tbe/lookup.h"
#include "tbe/rows.h"
#include "tbe/runs.h"

namespace {

// A feature's outputs lie too far apart for the hardware's prefetcher.
constexpr i64 kSamplesAhead = 8;

// Some consecutive bags of one feature.
struct Task {
  const LookupArgs a;  // A copy, which the stores cannot alias.
  const Feature feature;
  const i64 first_bag, first_sample, end_sample;
  const u32 ahead = rows_ahead(feature.dim * sizeof(WEIGHT));
  const Range lookups = a.lookups.span(first_bag + first_sample, first_bag + end_sample);

  Range bag(i64 sample) const { return a.lookups.bag(first_bag + sample); }
  OUTPUT* output(i64 sample) const { return a.output + sample * a.layout.width + feature.column; }
  INLINE const WEIGHT* address(u32 row) const { return a.row_at(feature, a.place_of(feature, row)); }

  // Calls `ask(row)` if the task has a row at `position`.
  template <class Ask>
  INLINE void prefetch_at(u32 position, Ask ask) const {
    if (position >= lookups.end) return;
    prefetch_stream(a.lookups.ids + position);
    if (WEIGHTED) prefetch_stream(a.lookups.weights + position);
    if (const u64 id = a.lookups.ids[position]; id < feature.rows) ask(address(id));
  }

  INLINE void prefetch_whole(u32 position) const {
    prefetch_at(position, [&](const WEIGHT* row) LAMBDA_INLINE { prefetch_row(row, feature.dim * sizeof(WEIGHT)); });
  }

  // The row at `position`, or null.
  INLINE const WEIGHT* row(u32 position) const {
    if (FRESH && a.lookups.ids[position] == kFresh) return nullptr;
    const u32 number = a.lookups.row(a.lookups.ids[position], position, feature);
    return number == kNoRow ? nullptr : address(number);
  }

  // `count` elements from `column` on of what `row(position)` gave, or null. Initial values are made in `room`.
  INLINE const WEIGHT* part(const WEIGHT* row, u32 position, int column, int count, WEIGHT* room) const {
#if FRESH
    if (row == nullptr && a.lookups.ids[position] == kFresh) {
      write_initial(a.initial(feature.table, position), column, count, room);
      return room;
    }
#endif
    return row ? row + column : nullptr;
  }
};

// Cuts each feature's bags into tasks of about equal work.
template <class Body>
void for_each_task(const LookupArgs& a, int threads, Body body) {
  constexpr i64 kLookupsInTask = 2048;
  const i64 features = a.layout.feature_count, batch = a.lookups.batch;
  const i64 work = a.lookups.count + features * batch;
  const i64 cuts = lesser(batch, lesser<i64>(ceil_div(work, features * kLookupsInTask), 4 * threads));
  parallel_for(work * a.layout.width < 8192 * features ? 1 : threads, features * cuts, [&](i64 task) {
    const i64 f = task / cuts, cut = task % cuts;
    const Task own{a, a.layout.features[f], f * batch, batch * cut / cuts, batch * (cut + 1) / cuts};
    for (u32 i = 0; i < own.ahead; ++i) own.prefetch_whole(own.lookups.begin + i);
    body(own);
  });
}

template <class Zeros>
INLINE void pool(const Task& task, i64 sample, int column, Zeros sums) {
  const Range bag = task.bag(sample);
  if (sample + kSamplesAhead < task.end_sample) sums.prefetch(task.output(sample + kSamplesAhead) + column);
  for (u32 position = bag.begin; position < bag.end; ++position) {
    task.prefetch_at(position + task.ahead, [&](const WEIGHT* row) LAMBDA_INLINE { sums.prefetch(row + column); });
    const WEIGHT* row = task.row(position);
    WEIGHT room[kBlock];
    const WEIGHT* part = task.part(row, position, column, sums.kVectors * kLanes, room);
    if (part) sums.add(part, WEIGHTED ? task.a.lookups.weights[position] : 1.0f);
  }
  sums.store_times(task.output(sample) + column, pooling_factor<MEAN>(bag.size()));
}

}  // namespace

CPU_KERNEL(tbe_forward, LookupArgs) {
  for_each_task(a, threads, [](const Task task) {
    const int last = (task.feature.dim - 1) / kBlock * kBlock;
    with_sums(task.feature.dim - last, [&](auto zeros) LAMBDA_INLINE {
      for (i64 sample = task.first_sample; sample < task.end_sample; ++sample) {
        prefetch_stream(task.a.lookups.offsets + task.first_bag + sample);
        for (int column = 0; column < last; column += kBlock) pool(task, sample, column, Sums<kBlockVectors>(kBlock));
        pool(task, sample, last, zeros);
      }
    });
  });
}

CPU_KERNEL(tbe_weights_grad, LookupArgs) {
  for_each_task(a, threads, [&](const Task& task) {
    for (i64 sample = task.first_sample; sample < task.end_sample; ++sample) {
      const Range bag = task.bag(sample);
      for (u32 position = bag.begin; position < bag.end; ++position) {
        task.prefetch_whole(position + task.ahead);
        const WEIGHT* row = task.row(position);
        Floats dot = {};
        for (int column = 0; column < task.feature.dim; column += kLanes) {
          const int lanes = lesser(kLanes, task.feature.dim - column);
          WEIGHT room[kLanes];
          const WEIGHT* part = task.part(row, position, column, kLanes, room);
          if (part == nullptr) break;
          dot += load(part, lanes) * load(task.output(sample) + column, lanes);
        }
        a.weights_grad[position] = sum(dot) * pooling_factor<MEAN>(bag.size());
      }
    }
  });
}

CPU_KERNEL(tbe_forward_unpooled, LookupArgs) {
  forward_unpooled(a, threads, [&](int feature, Range range) {
    const i64 batch = a.lookups.batch, dim = a.layout.width;
    const Task task{a, a.layout.features[feature], feature * batch, 0, batch};
    for (i64 position = range.begin; position < range.end; ++position) {
      task.prefetch_whole(position + task.ahead);
      const WEIGHT* row = task.row(position);
      for (int column = 0; column < dim; column += kLanes) {
        const int lanes = lesser<int>(kLanes, dim - column);
        WEIGHT room[kLanes];
        const WEIGHT* part = task.part(row, position, column, kLanes, room);
        store(a.output + position * dim + column, part ? load(part, lanes) : Floats{}, lanes);
      }
    }
  });
}
