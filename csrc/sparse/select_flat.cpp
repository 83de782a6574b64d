// See select_flat.h. A pack is a byte, and a task copies the rows that begin in its piece.
#include "sparse/select_flat.h"

#include <cstring>

#include "common/cpu.h"

constexpr int kTile = 1 << 16, kRowsAhead = 8, kPrefetchedBytes = 256;

// With a Width other than 0, that is the part's, and a copy needs no call.
template <int Width>
static void copy_rows(const FlatArgs a, const Part p) {
  const i64 width = Width ? Width : p.width, prefetched = lesser<i64>(width, kPrefetchedBytes);
  const i64 end = lesser(ceil_div(p.begin + kTile, width), p.count);
  for (i64 row = ceil_div(p.begin, width); row < end; ++row) {
    prefetch(p.source + p.pick(a.indices[p.first + lesser(row + kRowsAhead, end - 1)]) * width, prefetched);
    std::memcpy(p.out + row * p.pitch, p.source + a.check(p, row) * width, width);
  }
}

CPU_KERNEL(select_flat, FlatArgs) {
  const FlatMatrix& last = a.matrices[a.count - 1];
  const i64 units = a.band ? last.count * a.pitch : last.first_output + last.count * last.width;
  const i64 bytes = units * a.unit + 8 * (last.first_index + last.count);
  parallel_for(bytes < 4 * kTile ? 1 : threads, a.tasks, [&](i64 task) {
    const Part p = a.part<Thread>(task, kTile);
    switch (p.width) {
      case 0: return a.check_only<Thread>(p);
      case 4: return copy_rows<4>(a, p);
      case 8: return copy_rows<8>(a, p);
      case 16: return copy_rows<16>(a, p);
      case 32: return copy_rows<32>(a, p);
      case 64: return copy_rows<64>(a, p);
      default: return copy_rows<0>(a, p);
    }
  });
}
