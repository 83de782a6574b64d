// CUDA entry point of start.h: a block for each task, and a warp for each row.
#include "common/pack.cuh"
#include "tbe/dynamic/start.h"

constexpr int kThreads = 256;

CUDA_KERNEL(dynamic_start, StartArgs, kThreads, 6) {
  const i64 number = a.table_of(blockIdx.x);
  const Range share = a.share(number, blockIdx.x, threadIdx.x == 0);
  const Table table = a.layout.tables[number];
  const Map map = a.maps.of(number);
  const float state = float(a.initial_state);
  for (u32 i = share.begin + warp_id(); i < share.end; i += kThreads / kWarp) {
    const u32 row = a.new_rows[i];
    const Initial initial(map.shape, map.records()[row].id);
    const NewRow data = a.place_of(table, row);
    for (int column = lane_id(); column < table.dim; column += kWarp) {
      data.weight[column] = from_float<WEIGHT>(initial.at(column / 2, column % 2));
      if (data.states[0]) data.states[0][column] = state;
      if (data.states[1]) data.states[1][column] = state;
    }
    if (data.row_state && lane_id() == 0) *data.row_state = state;
  }
}
