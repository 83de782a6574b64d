// CPU entry point of find.h. Lookups go in groups: first their buckets are fetched, then their records.
#include "tbe/dynamic/find.h"
#include "tbe/runs.h"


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
  for_each_run(a, threads, kTask, [&](int feature, Range range) {
    if (feature >= 0) return find_all(a, a.layout.features[feature], range.begin, range.end);
    for (u32 position = range.begin; position < range.end; ++position) a.write(position, -1, -1);
  });
}
