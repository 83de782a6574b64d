// CPU entry point of find.h. Lookups go in groups: first their buckets are fetched, then their records.
#include "tbe/dynamic/find.h"

#include "common/cpu.h"

namespace {

constexpr i64 kTask = 2048, kGroup = 64;

void find_all(const FindArgs& a, const Feature& feature, i64 begin, i64 end) {
  const Map map = a.maps.of(feature.table);
  const INDEX* ids = a.lookups.ids;
  for (i64 first = begin; first < end; first += kGroup) {
    const i64 last = lesser(first + kGroup, end);
    if (map.shape.buckets > 0) {
      for (i64 i = first; i < last; ++i) prefetch(map.buckets() + map.home(ids[i]), 1);
      for (i64 i = first; i < last; ++i) {
        prefetch(map.records() + map.candidate(map.buckets()[map.home(ids[i])], map.tag(ids[i]), 0), 1);
      }
    }
    for (i64 i = first; i < last; ++i) a.find(i, ids[i], feature, map);
  }
}

}  // namespace

CPU_KERNEL(dynamic_find, FindArgs) {
  parallel_for(threads, ceil_div(a.lookups.count, kTask), [&](i64 task) {
    const i64 end = lesser((task + 1) * kTask, a.lookups.count), features = a.layout.feature_count;
    for (i64 position = task * kTask, stop; position < end; position = stop) {
      const i64 next = a.next_feature(position);
      stop = next <= features ? lesser<i64>(end, a.lookups.offsets[next * a.lookups.batch]) : end;
      if (next > 0 && next <= features) {
        find_all(a, a.layout.features[next - 1], position, stop);
      } else {
        for (i64 i = position; i < stop; ++i) a.write(i, -1, -1);
      }
    }
  });
}
