// CUDA entry points of admit.h, one for each phase. A block has a tile of one table's entries, and an equal share of the
// table's other work. No block waits for another: one finds its places by adding up what earlier tiles counted before.
#include "common/cuda.cuh"
#include "tbe/dynamic/admit.h"

constexpr int kThreads = 512;

struct Block : Admission {
  const u32 tile, tiles;  // A block past its table's tiles has no work.

  INLINE Block(const AdmitArgs& a)
      : Admission(a, a.table_of(blockIdx.x)), tile(blockIdx.x - a.first_tile(table)),
        tiles(greater(ceil_div(segment.count, kTile), 1u)) {}

  INLINE bool is_idle() const { return tile >= tiles || !is_dynamic(); }
  INLINE bool leads() const { return tile == 0 && threadIdx.x == 0; }

  // The `part`-th of `parts` equal shares.
  static INLINE Range share(Range all, u32 part, u32 parts) {
    const u64 each = ceil_div<u64>(all.size(), parts);
    return {u32(lesser<u64>(all.begin + each * part, all.end)), u32(lesser<u64>(all.begin + each * (part + 1), all.end))};
  }
  INLINE Range share(u32 begin, u32 end) const { return share({begin, end}, tile, tiles); }
  INLINE Range entries() const { return share(segment.start, end()); }
  INLINE Range leader_slots() const { return share(2 * segment.start, counts_sightings() ? 2 * end() : 2 * segment.start); }

  // These two are called by the whole block.
  static INLINE u64 sum(u64 value) {
    u64 total;
    block_prefix_sum<kThreads>(value, total);
    return total;
  }
  INLINE u64 earlier_tiles() const {
    u64 own = 0;
    for (u32 other = threadIdx.x; other < tile; other += kThreads) own += a.tile_counts[blockIdx.x - tile + other];
    return sum(own);
  }

  // A thread's run of the window, and how many of its rows rank above the bar and, in the high half, on it.
  INLINE Range run(const Demand& demand) const { return share(share(0, demand.window), threadIdx.x, kThreads); }
  INLINE u64 count_run(Range run, u32 bar) const {
    u64 count = 0;
    for (u32 place = run.begin; place < run.end; ++place) {
      const u32 rank = ranks()[place];
      count += u64(rank > bar) | u64(rank == bar) << 32;
    }
    return count;
  }
};

template <class Body>
INLINE void for_each(Range range, Body body) {
  for (u32 i = range.begin + threadIdx.x; i < range.end; i += kThreads) body(i);
}

template <bool Stamps>
INLINE void begin(const AdmitArgs& a) {
  const Block b(a);
  if (b.tile >= b.tiles) return;
  if (b.leads()) b.write_offsets();
  const i64 clock = Stamps && b.is_dynamic() ? b.clock() : 0;
  u64 counts = 0;
  for_each(b.entries(), [&](u32 i) {
    const RawEntry entry = a.entries[i];
    const bool is_raw = b.is_dynamic() && entry.id != -1;
    const i32 row = !is_raw ? i32(entry.id) : Stamps ? b.touch(entry, clock) : kMissing;
    a.rows[i] = row, a.sources[i] = entry.source;
    if (row == kMissing) b.meet(i, entry.id, Stamps && b.counts_sightings());
    if (is_raw) counts += 1 | u64(row >= 0) << 32;
  });
  if (!Stamps) return;
  counts = b.sum(counts);
  if (threadIdx.x == 0) atomicAdd(&b.work().lookups, u32(counts)), atomicAdd(&b.work().hits, u32(counts >> 32));
}

CUDA_KERNEL(dynamic_touch, AdmitArgs, kThreads, 3) { begin<true>(a); }

CUDA_KERNEL(dynamic_judge, AdmitArgs, kThreads, 3) {
  const Block b(a);
  if (b.is_idle()) return;
  u64 waiting = 0;
  for_each(b.entries(), [&](u32 i) { waiting += a.rows[i] == kMissing && b.leader_of(i) == i && b.judge(i); });
  waiting = b.sum(waiting);
  if (threadIdx.x == 0) a.tile_counts[blockIdx.x] = waiting, atomicAdd(&b.work().waiting, u32(waiting));
}

// Lists the ids that wait, and ranks the window.
CUDA_KERNEL(dynamic_rank, AdmitArgs, kThreads, 3) {
  __shared__ u32 counts[kRanks];
  const Block b(a);
  if (b.is_idle()) return;
  for_each(b.leader_slots(), [&](u32 slot) { b.forget(slot); });
  if (a.tile_counts[blockIdx.x] > 0) {
    const Range own = b.share(b.entries(), threadIdx.x, kThreads);
    u32 count = 0, total;
    for (u32 i = own.begin; i < own.end; ++i) count += a.rows[i] == kWaiting;
    u32 place = b.segment.start + u32(b.earlier_tiles());
    place += block_prefix_sum<kThreads>(count, total);
    for (u32 i = own.begin; i < own.end; ++i) {
      if (a.rows[i] == kWaiting) a.waiting[place++] = i;
    }
  }

  const Demand demand = b.demand();
  if (demand.window == 0) return;
  const i64 clock = b.clock();
  for_each({0, kRanks}, [&](u32 rank) { counts[rank] = 0; });
  __syncthreads();
  for_each(b.share(0, demand.window), [&](u32 place) {
    const u32 rank = b.rank(demand.row_at(place), clock);
    b.ranks()[place] = u16(rank);
    if (rank > 0) atomicAdd(counts + rank, 1u);
  });
  __syncthreads();
  for_each({0, kRanks}, [&](u32 rank) {
    if (counts[rank] > 0) atomicAdd(b.histogram() + rank, counts[rank]);
  });
}

// Each block finds the bar for itself, and counts its share of the window against it.
CUDA_KERNEL(dynamic_count, AdmitArgs, kThreads, 3) {
  constexpr int kEach = kRanks / kThreads;
  __shared__ u32 bar, quota;
  const Block b(a);
  if (b.is_idle()) return;
  for_each(b.leader_slots(), [&](u32 slot) { b.remember(slot); });
  const Demand demand = b.demand();
  if (demand.window == 0) return;

  if (threadIdx.x == 0) bar = 0, quota = 0;
  const u32 top = kRanks - 1 - threadIdx.x * kEach;
  u32 counts[kEach], own = 0, total;
#pragma unroll
  for (int k = 0; k < kEach; ++k) own += counts[k] = b.histogram()[top - k];
  u32 above = block_prefix_sum<kThreads>(own, total);
#pragma unroll
  for (int k = 0; k < kEach; ++k) {
    if (above < demand.wanted && above + counts[k] >= demand.wanted) bar = top - k, quota = demand.wanted - above;
    above += counts[k];
  }
  __syncthreads();
  const u64 count = b.sum(b.count_run(b.run(demand), bar));
  if (threadIdx.x == 0) a.tile_counts[blockIdx.x] = count;
  if (b.leads()) {
    Work& work = b.work();
    work.bar = bar, work.quota = quota;
    work.victims = lesser(total, demand.wanted), work.expired = lesser(counts[0], demand.wanted);
  }
}

// Lists the victims, in the order of the window.
CUDA_KERNEL(dynamic_choose, AdmitArgs, kThreads, 3) {
  const Block b(a);
  if (b.is_idle()) return;
  const Demand demand = b.demand();
  if (demand.window == 0 || a.tile_counts[blockIdx.x] == 0) return;
  const Work work = b.work();
  const Range run = b.run(demand);
  u64 before = b.earlier_tiles(), total;
  before += block_prefix_sum<kThreads>(b.count_run(run, work.bar), total);
  u32 level = u32(before >> 32);
  u32* victim = b.new_rows() + work.renewed + demand.free + u32(before) + lesser(level, work.quota);
  for (u32 place = run.begin; place < run.end; ++place) {
    const u32 rank = b.ranks()[place];
    if (rank > work.bar || (rank == work.bar && level++ < work.quota)) *victim++ = demand.row_at(place);
  }
}

CUDA_KERNEL(dynamic_give, AdmitArgs, kThreads, 3) {
  const Block b(a);
  if (b.is_idle()) return;
  const Demand demand = b.demand();
  for_each(b.share(0, b.work().waiting), [&](u32 place) { b.give(demand, place); });
}

CUDA_KERNEL(dynamic_follow, AdmitArgs, kThreads, 3) {
  const Block b(a);
  if (b.leads()) b.close();
  if (!b.is_idle()) for_each(b.entries(), [&](u32 i) { b.follow(i); });
}

CUDA_KERNEL(dynamic_meet, AdmitArgs, kThreads, 3) { begin<false>(a); }

CUDA_KERNEL(dynamic_group, AdmitArgs, kThreads, 3) {
  const Block b(a);
  if (!b.is_idle()) for_each(b.entries(), [&](u32 i) { b.group(i); });
}
