// Lifts the tests of how wide `Ints` are out of a CPU loop. On short segments they take up to a quarter of its time.
#pragma once

#include "jagged/offsets.h"

// Returns `loop()`. Each branch inlines its own copy, in which the compiler knows the width, and that `usual` holds.
// `ints` and `usual` must come from a local copy of the arguments, which the loop's stores cannot alias.
template <class Loop>
INLINE auto specialised(const Ints& ints, bool usual, Loop loop) {
  if (usual && ints.bytes == 4) return loop();
  if (usual && ints.bytes == 8) return loop();
  return loop();
}
