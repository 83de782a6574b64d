// CPU entry point of assign.h.
#include "tbe/dynamic/assign.h"

#include "common/cpu.h"

CPU_KERNEL(dynamic_assign, AssignArgs) {
  constexpr i64 kAhead = 16;
  const Map map = a.maps.of(a.table);
  for (i64 item = 0; item < a.count; ++item) {
    if (const i64 later = item + kAhead; later < a.count) {
      prefetch(map.buckets() + map.home(a.rows ? a.ids[later] : map.records()[later].id), 1);
    }
    a.assign(map, item);
  }
}
