// See columns.h. A piece is a whole range of columns.
#include <cstring>

#include "common/cpu.h"
#include "sparse/columns.h"

using Args = Columns<Range>;

CPU_KERNEL(gather_columns, Args) {
  const i64 grain = ceil_div<i64>(1 << 18, a.row_bytes);
  parallel_for(threads, ceil_div(a.rows, grain), [&](i64 task) {
    u8* out = a.out + task * grain * a.row_bytes;
    for (i64 row = task * grain; row < lesser((task + 1) * grain, a.rows); ++row) {
      for (const Range* range = a.pieces; range < a.pieces + a.count; out += range++->bytes) {
        const i32 input = range->input, column = range->column;
        if (input < 0) {
          std::memset(out, 0, range->bytes);
        } else if (range->bytes > 0) {  // An input with no columns has no address.
          std::memcpy(out, a.inputs[input].data + row * a.inputs[input].stride + column, range->bytes);
        }
      }
    }
  });
}
