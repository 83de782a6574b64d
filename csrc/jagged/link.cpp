// See link.h. The last pick is pushed first, so each list ascends.
#include "common/cpu.h"
#include "jagged/link.h"

CPU_KERNEL(link_picks, Args) {
  for (i64 i = a.count - 1; i >= 0; --i) {
    const i64 pick = a.picks[i];
    if (pick >= 0 && pick < a.segments) a.nexts[i] = a.heads[pick], a.heads[pick] = i;
  }
}
