// Asks Linux for huge pages for a fresh result, which would else spend longer in page faults than in its kernel.
#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "common/cpu.h"

// Less may hold no whole huge page. Under 32 MiB the memory may be malloc's heap, where the advice outlives the tensor.
// NumPy makes the same trade, from the same size.
constexpr i64 kSmallest = 4 << 20;

struct PagesArgs {
  u8* start;
  i64 bytes;
};

CPU_KERNEL(prefer_huge, PagesArgs) {
#ifdef MADV_HUGEPAGE
  if (a.bytes < kSmallest) return;
  const i64 skipped = -reinterpret_cast<u64>(a.start) % sysconf(_SC_PAGESIZE);
  madvise(a.start + skipped, a.bytes - skipped, MADV_HUGEPAGE);
#endif
}
