// The kernels' side of the fault record; opspack/runtime/faults.py reads it.
#pragma once

#include "common/base.h"

struct alignas(16) Fault {
  u64 head;  // The code above 40 bits of position. 0 means no fault.
  i64 value;
};

// Reports bad data. A null slot drops the report.
INLINE void report(Fault* slot, i64 code, i64 position, i64 value) {
  if (slot == nullptr) return;
  constexpr u64 kPositionMask = (1ull << 40) - 1;
  const u64 head = u64(code) << 40 | (u64(position) & kPositionMask);
#ifdef __CUDACC__
  // One 16-byte store, so that racing reports do not mix. Atomics on host memory are not available on every link.
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(slot), "l"(head), "l"(value));
#else
  // The earliest position wins. A thread that is writing holds the head at kBusy, so that racing reports do not mix.
  constexpr u64 kBusy = ~0ull;
  for (;;) {
    u64 seen = __atomic_load_n(&slot->head, __ATOMIC_RELAXED);
    if (seen == kBusy) continue;
    if (seen != 0 && (seen & kPositionMask) <= (head & kPositionMask)) return;
    if (__atomic_compare_exchange_n(&slot->head, &seen, kBusy, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) break;
  }
  slot->value = value;
  __atomic_store_n(&slot->head, head, __ATOMIC_RELEASE);
#endif
}
