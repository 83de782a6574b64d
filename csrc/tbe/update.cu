// The optimizer step over sorted entries: balanced, fused and deterministic.
//
// Each table's entries are cut into equal chunks, one for a warp. A chunk's edge moves forward to the next new row if
// there is one nearby, so only long runs of one row are ever cut. A warp gives each short run to a lane group and takes
// the longer ones whole. The parts of a cut run are added in a tree of fixed shape: whichever warp finishes the last
// child of a node adds up that node, so none waits, and the order of the sum does not depend on timing.
// Macros: PLACE, an unsigned type that can index the gradient.
#include "tbe/update_row.cuh"

constexpr int kThreads = 64, kPlanThreads = 256;
// 16-bit rows gain more from occupancy than they lose to a few spills, unless states fill the registers too.
constexpr int kBlocks = sizeof(WEIGHT) == 2 && RULE::kStates == 0 ? 16 : 12;
constexpr u32 kChunk = 128;              // Entries in a full chunk. Short of workspace, a wide table gets more.
constexpr u32 kWindow = kChunk + kWarp;  // Entries staged in shared memory.
constexpr u32 kShortRun = 32;
constexpr u32 kFanIn = 16;

struct alignas(16) Chunks {
  u32 first;     // Among the chunks of all tables.
  u32 size;      // Entries in each.
  i64 partials;  // Where the table's partial sums start. A chunk has two: for its first run and for its last.
};

struct UpdateArgs {
  Update u;
  Step* step;
  Chunks* chunks;  // Of each table, and one more whose `first` is the total.
  u32* tickets;    // Per chunk: counts the finished children of a node.
  float* partials;
  i64 ticket_count;
  i64 wanted_chunks;  // Chunks shrink until there are about this many...
  i64 partial_room;   // ...as far as this many floats hold the partial sums, beside two rows a table.
};

// Counts the step, sizes each table's chunks by its width and its share of the work, and clears the tickets.
CUDA_KERNEL(tbe_update_plan, UpdateArgs, kPlanThreads, 1) {
  if (blockIdx.x > 0) {
    const i64 first = i64(blockIdx.x - 1) * kPlanThreads + threadIdx.x, stride = i64(gridDim.x - 1) * kPlanThreads;
    for (i64 i = first; i < a.ticket_count; i += stride) a.tickets[i] = 0;
    if (first == 0) *a.step = Step::next(a.u.settings, a.u.counters, a.u.factor);
    return;
  }
  const int tables = int(a.u.layout.table_count);
  const auto lanes = [](int dim) { return u64(slice_count(dim)) << group_bits(dim); };
  u64 work = 0, elements = 0, all_work, all_elements;
  for (int t = threadIdx.x; t < tables; t += kPlanThreads) {
    work += a.u.sorted.segments[t].count * lanes(a.u.layout.tables[t].dim);
    elements += u64(a.u.sorted.segments[t].count) * a.u.layout.tables[t].dim;
  }
  block_prefix_sum<kPlanThreads>(work, all_work);
  block_prefix_sum<kPlanThreads>(elements, all_elements);
  const u64 size_for_room = ceil_div<u64>(2 * all_elements, a.partial_room);

  u64 chunks_before = 0, floats_before = 0;
  for (int base = 0; base <= tables; base += kPlanThreads) {
    const int t = base + threadIdx.x, dim = t < tables ? a.u.layout.tables[t].dim : 1;
    const u64 full = lanes(dim) * sizeof(GRAD) > 32 ? kChunk / 2 : kChunk;  // Wide rows would crowd the cache.
    const u64 size_for_work = lesser(ceil_div<u64>(all_work, a.wanted_chunks * lanes(dim)), full);
    const u32 size = u32(greater<u64>(greater(size_for_work, size_for_room), greater(16 / slice_count(dim), 2)));
    const u64 chunks = t < tables ? ceil_div(a.u.sorted.segments[t].count, size) : 0;
    u64 added_chunks, added_floats;
    const u64 first = chunks_before + block_prefix_sum<kPlanThreads>(chunks, added_chunks);
    const u64 floats =
        floats_before + block_prefix_sum<kPlanThreads>(ceil_div<u64>(2 * chunks * dim, 8) * 8, added_floats);
    if (t <= tables) a.chunks[t] = {u32(first), size, i64(floats)};
    chunks_before += added_chunks, floats_before += added_floats;
  }
}

// A warp's entries, ready for the inner loop.
struct Window {
  PLACE places[kWindow];
  float scales[SCALED ? kWindow : 1];
  u32 run_rows[kWindow];
  u8 run_starts[kWindow + 1];
};
static_assert(kWindow < 256);

template <int V>
struct ChunkUpdate {
  const UpdateArgs& a;
  const int table_number;
  const Table table;
  const Segment segment;
  const Chunks chunks;
  const u32 chunk;
  Window& window;

  INLINE u32 row_at(u32 i) const { return a.u.sorted.entries[segment.start + i].row; }
  INLINE u32 reach() const { return lesser<u32>(chunks.size, kWarp); }
  INLINE PLACE place_of(u32 source) const { return gradient_place<PLACE>(a.u.layout, POOLED, source, a.u.grad_stride); }

  // Where chunk `number` starts: at the first new row within reach, or else in the middle of a run, which sets `cut`.
  INLINE u32 edge(u32 number, bool& cut) const {
    const u32 nominal = lesser(number * chunks.size, segment.count), i = nominal + lane_id();
    const bool fresh = lane_id() < reach() && (i == 0 || i >= segment.count || row_at(i) != row_at(i - 1));
    const u32 lanes = __ballot_sync(kAllLanes, fresh);
    cut = lanes == 0;
    return cut ? nominal : nominal + __ffs(lanes) - 1;
  }

  // Stages `count` entries from `begin`, and returns the number of runs in them.
  INLINE u32 stage(u32 begin, u32 count) const {
    constexpr int kRounds = kWindow / kWarp;
    Entry entries[kRounds];
#pragma unroll
    for (int k = 0; k < kRounds; ++k) {
      const u32 i = k * kWarp + lane_id();
      entries[k] = i < count ? a.u.sorted.entries[segment.start + begin + i] : Entry{kNoRow, 0};
      if (SCALED && i < count) window.scales[i] = a.u.sorted.scales[segment.start + begin + i];
    }
    u32 runs = 0, last_row = kNoRow;
#pragma unroll
    for (int k = 0; k < kRounds; ++k) {
      if (k * kWarp >= count) break;
      const u32 i = k * kWarp + lane_id(), above = __shfl_up_sync(kAllLanes, entries[k].row, 1);
      const bool fresh = i < count && entries[k].row != (lane_id() == 0 ? last_row : above);
      const u32 lanes = __ballot_sync(kAllLanes, fresh), run = runs + __popc(lanes & lanes_below());
      window.places[i] = place_of(entries[k].source);
      if (fresh) window.run_starts[run] = i, window.run_rows[run] = entries[k].row;
      runs += __popc(lanes);
      last_row = from_lane(entries[k].row, kWarp - 1);
    }
    if (lane_id() == 0) window.run_starts[runs] = count;
    __syncwarp();
    return runs;
  }

  INLINE Term<PLACE> staged(u32 i) const { return {window.places[i], SCALED ? window.scales[i] : 1.0f}; }

  INLINE void prefetch_row(u32 row) const {
    const int group = 1 << group_bits(table.dim), member = lane_id() & (group - 1);
    if (member * kPerLane >= table.dim) return;
    const RowData data = a.u.data_of(table, row, 0);
    prefetch_to_l2(data.weight + member * kPerLane);
#pragma unroll
    for (int s = 0; s < RULE::kStates; ++s) prefetch_to_l2(data.states[s] + member * kPerLane);
    if (RULE::kRowState && member == 0) prefetch_to_l2(data.row_state);
  }

  // The runs [first, end) of the window that are short, a lane group each.
  INLINE void update_short_runs(u32 begin, u32 first, u32 end) const {
    const u32 group = lane_id() >> group_bits(table.dim), groups = kWarp >> group_bits(table.dim);
    const Step step = a.u.step_for(*a.step, table_number);
    for (u32 base = first; base < end; base += groups) {
      const u32 run = lesser(base + group, end - 1), start = window.run_starts[run];
      const u32 length = window.run_starts[run + 1] - start;
      const bool active = base + group < end && length <= kShortRun;
      if (RULE::kUpdates && run + groups < end) prefetch_row(window.run_rows[run + groups]);
      if (!__any_sync(kAllLanes, active)) continue;
      deliver<V>(a.u, step, table, {active, window.run_rows[run], segment.start + begin + start, nullptr},
                 [&](auto lane) {
                   return sum_terms<Access::kReadOnly>(a.u.grad, lane, start, active ? start + length : 0, 1,
                                                       [&](u32 i) { return staged(i); });
                 });
    }
  }

  INLINE bool in_first_group() const { return lane_id() >> group_bits(table.dim) == 0; }

  // Where the sum of a cut run's part is kept. The run's first part lies at the end of `first_chunk`.
  INLINE float* partial(u32 first_chunk, u32 part) const {
    return a.partials + chunks.partials + (2 * u64(first_chunk + part) + (part == 0)) * table.dim;
  }

  // One run of `length` entries from `start` in the window, by the whole warp.
  INLINE void update_long_run(u32 begin, u32 start, u32 length, u32 row, bool cut_before, bool cut_after) const {
    const u32 size = chunks.size;
    u32 first_chunk = chunk, end_chunk = chunk + 1;
    if (cut_before) first_chunk = warp_first_true(1, chunk, [&](u32 c) { return row_at(c * size - 1) == row; }) - 1;
    if (cut_after) {
      end_chunk = warp_first_true(chunk + 2, ceil_div(segment.count, size), [&](u32 c) {
        return c * size + reach() > segment.count || row_at(c * size + reach() - 1) != row;
      });
    }
    const u32 parts = end_chunk - first_chunk;
    u32 part = chunk - first_chunk;
    const Step step = a.u.step_for(*a.step, table_number);
    Target target{in_first_group(), row, segment.start + begin + start,
                  parts > 1 ? partial(first_chunk, part) : nullptr};
    deliver<V>(a.u, step, table, target, [&](auto lane) {
      return sum_terms_by_warp<Access::kReadOnly>(a.u.grad, lane, start, start + length, [&](u32 i) -> Term<PLACE> {
        if (!WIDE || i < kWindow) return staged(i);
        const u32 at = segment.start + begin + i;
        return {place_of(a.u.sorted.entries[at].source), SCALED ? a.u.sorted.scales[at] : 1.0f};
      });
    });

    target.entry = segment.start + (first_chunk + 1) * size;  // Any entry of the run serves, if it is always the same.
    for (u32 span = 1; span < parts; span *= kFanIn) {
      part -= part % (span * kFanIn);
      const u32 children = lesser(kFanIn, ceil_div(parts - part, span));
      if (children == 1) continue;
      __threadfence();
      __syncwarp();
      // A node's ticket is that of the chunk where its second child starts, which no other node has.
      const u32 finished = lane_id() == 0 ? atomicAdd(a.tickets + chunks.first + first_chunk + part + span, 1u) : 0;
      if (from_lane(finished, 0) != children - 1) return;
      __threadfence();
      target.partial = span * kFanIn < parts ? partial(first_chunk, part) : nullptr;
      deliver<V>(a.u, step, table, target, [&](auto lane) {
        return sum_terms_by_warp<Access::kCoherent>(a.partials, lane, 0, children, [&](u32 i) {
          return Term<i64>{partial(first_chunk, part + i * span) - a.partials, 1.0f};
        });
      });
    }
  }

  INLINE void run() const {
    bool cut_at_begin, cut_at_end;
    u32 begin = edge(chunk, cut_at_begin);
    const u32 end = edge(chunk + 1, cut_at_end);
    while (begin < end) {
      const u32 count = lesser(end - begin, kWindow);
      u32 runs = stage(begin, count), next = begin + count;
      const bool overflows = WIDE && next < end;
      if (overflows && runs > 1) {
        next = begin + window.run_starts[--runs];  // The last run may go on, so it waits for the next window.
      } else if (overflows) {
        next = warp_first_true(next, end, [&](u32 i) { return row_at(i) != window.run_rows[0]; });
      }
      const bool cut_last = cut_at_end && next == end;
      for (u32 base = 0; base < runs; base += kWarp) {
        const u32 run = base + lane_id();
        const bool is_long = run < runs && (window.run_starts[run + 1] - window.run_starts[run] > kShortRun ||
                                            (run == 0 && cut_at_begin) || (run == runs - 1 && cut_last));
        for (u32 lanes = __ballot_sync(kAllLanes, is_long); lanes != 0; lanes &= lanes - 1) {
          const u32 r = base + __ffs(lanes) - 1, start = window.run_starts[r];
          const u32 length = (r == runs - 1 ? next - begin : window.run_starts[r + 1]) - start;
          update_long_run(begin, start, length, window.run_rows[r], r == 0 && cut_at_begin, r == runs - 1 && cut_last);
        }
      }
      update_short_runs(begin, cut_at_begin, runs - cut_last);
      if (!WIDE) return;
      __syncwarp();
      begin = next, cut_at_begin = false;
    }
  }
};

CUDA_KERNEL(tbe_update, UpdateArgs, kThreads, kBlocks) {
  __shared__ Window windows[kThreads / kWarp];
  const Layout& layout = a.u.layout;
  const u32 chunk = blockIdx.x * (kThreads / kWarp) + warp_id();
  const i64 number = warp_first_true(0, layout.table_count, [&](i64 t) { return a.chunks[t + 1].first > chunk; });
  if (number == layout.table_count) return;
  const Table table = layout.tables[number];
  const Chunks chunks = a.chunks[number];
  int alignment = table.dim | int(layout.width);
  if (POOLED && (VECTORS & (VECTORS - 1))) {
    for (int i = table.first_feature; i < table.end_feature; ++i)
      alignment |= layout.features[layout.by_table[i]].column;
  }
  with_vector(alignment, [&](auto vector) {
    ChunkUpdate<decltype(vector)::kValue>{
        a, int(number), table, a.u.sorted.segments[number], chunks, chunk - chunks.first, windows[warp_id()]}
        .run();
  });
}
