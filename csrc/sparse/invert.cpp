// See invert.h.
#include "common/cpu.h"
#include "sparse/invert.h"

CPU_KERNEL(invert, InvertArgs) {
  const InvertArgs own = a;
  for (i64 i = 0; i < own.count; ++i) own.out[i] = -1;
  for (i64 i = 0; i < own.count; ++i) {
    own.invert(i, [](INDEX* address, INDEX value) {
      const INDEX before = *address;
      *address = value;
      return before;
    });
  }
}
