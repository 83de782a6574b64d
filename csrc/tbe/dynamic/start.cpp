// CPU entry point of start.h.
#include "tbe/dynamic/start.h"

#include "common/cpu.h"
#include "tbe/dynamic/initial_lanes.h"

CPU_KERNEL(dynamic_start, StartArgs) {
  const i64 tables = a.layout.table_count;
  i64 elements = 0;
  for (i64 t = 0; t < tables; ++t) elements += i64(a.outcomes[t].admitted) * a.layout.tables[t].dim;
  const Outcome last = a.outcomes[tables - 1];
  parallel_for(elements < 65536 ? 1 : threads, (last.start + last.entries) / kStartTile + tables, [&](i64 task) {
    const i64 number = a.table_of(u32(task));
    const Range share = a.share(number, u32(task), true);
    const Table table = a.layout.tables[number];
    const Map map = a.maps.of(number);
    for (u32 i = share.begin; i < share.end; ++i) {
      const NewRow data = a.place_of(table, a.new_rows[i]);
      write_initial(Initial(map.shape, map.records()[a.new_rows[i]].id), 0, table.dim, data.weight);
      for (float* state : data.states) {
        for (int column = 0; state && column < table.dim; ++column) state[column] = float(a.initial_state);
      }
      if (data.row_state) *data.row_state = float(a.initial_state);
    }
  });
}
