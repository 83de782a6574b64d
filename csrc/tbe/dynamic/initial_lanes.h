// Initial values in vector registers, for the CPU kernels.
#pragma once

#include "common/simd.h"
#include "tbe/dynamic/shape.h"

// Writes the `count` values from `column` on to `target`.
template <class T>
INLINE void write_initial(const Initial& initial, int column, int count, T* target) {
  using Ints = i32 __attribute__((vector_size(4 * kLanes)));
  for (int done = 0; done < count; done += kLanes) {
    const Words columns = lane_numbers() + u32(column + done);
    const Floats multiples = __builtin_convertvector(Ints(initial.multiple(columns >> 1, columns & 1)) - 65536, Floats);
    store(target + done, multiples * initial.unit, lesser(kLanes, count - done));
  }
}
