// The forward without pooling, for any row format. The work is cut by lookup, never by bag.
#pragma once

#include "tbe/stream.cuh"

// Writes the output of a lane group's lookups `written`. `read` is those too, or else empty, which gives zeros.
template <class Args, class Reader>
INLINE void copy_rows(const Args& a, const Reader& reader, Range read, Range written) {
  using Sum = typename Reader::Sum;
  const auto store = [&](u32 position, const Sum& row) {
    reader.store(a.output + u64(position) * u32(a.layout.width), row, 1.0f);
  };
  stream_rows(a.lookups, reader, read, [&](u32 position, const auto& pieces, auto) {
#pragma unroll
    for (int k = 0; k < Reader::kDepth; ++k) {
      if (position + k < read.end) store(position + k, Sum::of(pieces[k]));
    }
  });
  for (u32 position = written.begin + read.size(); position < written.end; ++position) store(position, Sum{});
}

// A lane group copies `a.split` consecutive rows. A lookup that is in no bag, is padding or is bad gives zeros.
template <class Format, class Args>
INLINE void forward_unpooled(const Args& a) {
  const auto& lookups = a.lookups;
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, bags = a.layout.feature_count * lookups.batch;
  for (i64 bag = thread; bag < bags; bag += i64(gridDim.x) * kThreads) lookups.bag(bag);

  const int bits = Format::unpooled_group_bits(int(a.layout.width));
  const i64 first = (thread >> bits) * a.split;
  Range rest{u32(lesser(first, lookups.count)), u32(lesser(first + a.split, lookups.count))};
  while (const u32 busy = __ballot_sync(kAllLanes, rest.size() > 0)) {
    // A warp has one reader's code at a time, so a group whose rows are of another kind waits for a later round.
    const FeatureRun run = lookups.first_run(a.layout, rest);
    const int own = greater(run.feature, 0), leading = from_lane(own, __ffs(busy) - 1);
    const bool joins = Format::are_alike(a, own, leading);
    const Range written = joins ? run.range : Range{0, 0}, read = run.feature < 0 ? Range{0, 0} : written;
    for (int slice = 0; slice < Format::shape(a, leading).slices; ++slice) {
      Format::with_reader(a, joins ? own : leading, bits, slice,
                          [&](const auto& reader) { copy_rows(a, reader, read, written); });
    }
    rest.begin += written.size();
  }
}
