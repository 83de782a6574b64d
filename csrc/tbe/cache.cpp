// CPU entry point of cache_replace.h, on one thread: with no GPU the cache gains nothing, and is there for portability.
#include <cstring>

#include "common/cpu.h"

INLINE u64 fetch_add(u64* counter, u64 amount) { return (*counter += amount) - amount; }
INLINE u64 reserve(u64* counter, u32 amount) { return fetch_add(counter, amount); }
INLINE bool swap_if(i32* value, i32 expected, i32 wanted) { return *value == expected && (*value = wanted, true); }

#include "tbe/cache_replace.h"

CPU_KERNEL(tbe_cache_admit, CacheArgs) {
  const u32 now = a.now();
  Tally tally;
  for (i64 position = 0; position < a.lookups.count; ++position) touch(a, position, now, tally);
  if (a.counting) a.counters->hits += tally.hits, a.counters->misses += tally.misses;
  if (a.wanted() > 0) {
    for (i64 slot = 0; slot < a.capacity; ++slot) ++a.round->ages[a.dirty[slot]][age_of(a.stamps[slot], now)];
    const Cutoff cutoff = Cutoff::of(a);
    for (i64 slot = 0; slot < a.capacity; slot += kStrip) a.counters->evictions += replace(a, slot, 1, now, cutoff);
  }
  settle(a, 0, 1);
}
