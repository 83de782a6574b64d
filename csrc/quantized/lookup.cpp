// The CPU forward over packed rows, pooled and unpooled: a gather and a segmented reduction.
// Macros: FORMATS, a bit for each format in this module; POOLED (0 or 1).
#include "quantized/codes.h"
#include "quantized/host.h"
#include "quantized/lookup.h"
#include "tbe/runs.h"

namespace {

constexpr int kMostVectors = POOLED ? lesser(16, 128 / kLanes) : 4;  // Columns are summed in blocks of up to these.

// Scaled codes and biases are summed apart, which saves an addition for each element. The two sums grow with opposite
// signs, and would cancel each other's digits in a long bag, so they are joined after this many rows.
constexpr u32 kRowsApart = 32;

// N vectors of a sum of rows. The last vector may reach past the row; what it finds there is never stored.
template <int Format, int N>
struct Sum {
  static constexpr int kBits = element_bits(Format), kVectorBytes = kLanes * kBits / 8;
  Floats terms[N] = {};
  Floats headers = {};  // Odd lanes sum the biases.

  INLINE void add(const u8* row, i64 skip, float weight) {
    Floats scale = Floats{} + weight;
    if constexpr (is_integer(Format)) {
      using Pairs = u32 __attribute__((vector_size(2 * kLanes)));
      const Floats header = widen_half(Shorts(Pairs{} + read<u32>(row))) * weight;
      headers += header;
      scale = header[0] - Floats{};
      row += kHeaderBytes;
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) terms[i] += scale * vector(row + skip + i * kVectorBytes);
  }

  INLINE Floats total(int i) const { return is_integer(Format) ? terms[i] + headers[1] : terms[i]; }

  static INLINE Floats vector(const u8* address) {
    if constexpr (Format == kFp32) return load(reinterpret_cast<const float*>(address));
    if constexpr (Format == kFp16) return load(reinterpret_cast<const Half*>(address));
    if constexpr (Format == kBf16) return load(reinterpret_cast<const BFloat16*>(address));
    if constexpr (is_integer(Format)) return load_codes<kBits>(address);
  }
};

// Some consecutive lookups of one feature.
struct Task {
  const LookupArgs& a;
  const Feature feature;
  const Storage storage;
  const Range lookups;
  const u8* const table = a.weight + storage.start;
  // Enough rows to keep the memory system busy, and few enough to stay in the cache.
  const u32 ahead = greater<u32>(2, lesser<u32>(64, 8192 / storage.stride));

  // For prefetching, where a bad id does no harm.
  INLINE u64 row_address(u32 position) const { return u64(table) + u64(a.lookups.ids[position]) * storage.stride; }

  // Asks for `Bytes` of the row at `position`, from `skip` on.
  template <int Bytes>
  INLINE void prefetch_part(u32 position, i64 skip) const {
    if (position >= lookups.end) return;
    const u64 start = row_address(position) + skip;
#pragma GCC unroll 16
    for (int at = 0; at < Bytes + 60; at += 64) prefetch_line(start + lesser(at, Bytes - 4));
  }

  // Sums N vectors of the rows of `bag`, from `column` on.
  template <int Format, int N>
  INLINE void pool_block(Range bag, int column, OUTPUT* output) const {
    using Block = Sum<Format, N>;
    constexpr int kBytes = greater(4, N * Block::kVectorBytes) + (is_integer(Format) ? kHeaderBytes : 0);
    const i64 skip = i64(column) * Block::kBits / 8;
    Floats earlier[N];  // What the runs before this one add up to.
    if (bag.size() > kRowsApart) std::memset(earlier, 0, sizeof earlier);
    for (u32 begin = bag.begin;; begin += kRowsApart) {
      const u32 end = lesser(bag.end, begin + kRowsApart);
      Block sum;
      for (u32 position = begin; position < end; ++position) {
        prefetch_stream(a.lookups.ids + position);
        prefetch_part<kBytes>(position + ahead, skip);
        // A prefetch is dropped when too many are waiting, so rows of several cache lines are asked for twice.
        if (kBytes > 64) prefetch_part<kBytes>(position + ahead / 6, skip);
        const u64 id = a.lookups.ids[position];
        if (id < feature.rows) {
          sum.add(table + id * storage.stride, skip, WEIGHTED ? a.lookups.weights[position] : 1.0f);
        } else {
          bad = true;
        }
      }
      if (POOLED && bag.size() > kRowsApart) {
#pragma GCC unroll 16
        for (int i = 0; i < N; ++i) sum.terms[i] = earlier[i] += sum.total(i);
        sum.headers = Floats{};
        if (end < bag.end) continue;
      }
      const int tail = lesser(kLanes, feature.dim - column - (N - 1) * kLanes);
      const float factor = pooling_factor<MEAN>(bag.size());
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i) store(output + column + i * kLanes, sum.total(i) * factor, i < N - 1 ? kLanes : tail);
      return;
    }
  }

  // Covers the row with blocks of N vectors, and what is left with ever smaller ones.
  template <int Format, int N = kMostVectors>
  INLINE void pool(Range bag, OUTPUT* output, int column = 0) const {
    for (; column + (N - 1) * kLanes < feature.dim; column += N * kLanes) pool_block<Format, N>(bag, column, output);
    if constexpr (N > 1) {
      if (column < feature.dim) pool<Format, N / 2>(bag, output, column);
    }
  }

  // Calls `body(Number<format>)`. Reports wait until after it, since a call would push the sums out of the registers.
  template <class Body>
  INLINE void run(Body body) const {
    for (u32 position = lookups.begin; position < lesser(lookups.end, lookups.begin + ahead); ++position) {
      prefetch(reinterpret_cast<const void*>(row_address(position)), lesser<u32>(storage.stride, 256));
    }
    with_number<FORMATS>(storage.kind / 2, body);
    for (u32 position = lookups.begin; bad && position < lookups.end; ++position) {
      a.lookups.row(a.lookups.ids[position], position, feature);
    }
  }

  mutable bool bad = false;
};

// Each feature's bags are cut into tasks, as many as its share of the lookups calls for.
INLINE void forward_pooled(const LookupArgs& a, int threads) {
  constexpr i64 kLookupsInTask = 2048, kBagsAhead = 4;
  const i64 features = a.layout.feature_count, batch = a.lookups.batch, work = a.lookups.count + features * batch;
  if (work * a.layout.width < 32768 * features) threads = 1;
  const i64 each = greater(kLookupsInTask, work / (16 * threads));
  const Array<i64> ends(features);  // Of each feature's tasks.
  for (i64 f = 0, tasks = 0; f < features; ++f) {
    ends[f] = tasks += lesser(batch, ceil_div(a.lookups.feature(f).size() + batch, each));
  }
  parallel_for(threads, ends[features - 1], [&](i64 number) {
    const i64 f = first_true<i64>(0, features, [&](i64 at) { return ends[at] > number; });
    const i64 before = f ? ends[f - 1] : 0, cut = number - before, cuts = ends[f] - before;
    const i64 first = batch * cut / cuts, end = batch * (cut + 1) / cuts;
    const Task task{a, a.layout.features[f], a.storage[f], a.lookups.span(f * batch + first, f * batch + end)};
    const i64 output_bytes = lesser<i64>(512, task.feature.dim * sizeof(OUTPUT));
    task.run([&](auto format) {
      for (i64 sample = first; sample < end; ++sample) {
        OUTPUT* output = a.output + sample * a.layout.width + task.feature.column;
        if (sample + kBagsAhead < end) prefetch_to_write(output + kBagsAhead * a.layout.width, output_bytes);
        task.pool<decltype(format)::kValue>(a.lookups.bag(f * batch + sample), output);
      }
    });
  });
}

INLINE void write_rows(const LookupArgs& a, int feature, Range range) {
  const Task task{a, a.layout.features[feature], a.storage[feature], range};
  task.run([&](auto format) {
    for (u32 at = range.begin; at < range.end; ++at) {
      task.pool<decltype(format)::kValue>({at, at + 1}, a.output + at * a.layout.width);
    }
  });
}

}  // namespace

CPU_KERNEL(quantized_forward, LookupArgs) {
  if constexpr (POOLED) {
    forward_pooled(a, threads);
  } else {
    forward_unpooled(a, threads, [&](int feature, Range range) { write_rows(a, feature, range); });
  }
}
