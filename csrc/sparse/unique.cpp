// See unique.h.
#include "sparse/unique.h"

#include "common/cpu.h"

// `visit` gets a copy of `a`, which the stores cannot alias.
template <class Visit>
static void for_pieces(const UniqueArgs& a, int threads, Visit visit) {
  parallel_for(a.count + a.bags < 8 * kTile ? 1 : threads, a.tasks, [&](i64 task) {
    const UniqueArgs own = a;
    visit(own, own.piece<Thread>(task));
  });
}

static void raise_to(i64& shared, i64 value) {
  i64 seen = __atomic_load_n(&shared, __ATOMIC_RELAXED);
  while (seen < value) {
    if (__atomic_compare_exchange_n(&shared, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return;
  }
}

CPU_KERNEL(measure_runs, UniqueArgs) {
  for_pieces(a, threads, [](const UniqueArgs& own, Piece piece) {
    const Extremes found = own.measure<Thread>(piece);
    raise_to(own.extremes[piece.run].flipped_least, found.flipped_least);
    raise_to(own.extremes[piece.run].greatest, found.greatest);
  });
}

CPU_KERNEL(make_keys, UniqueArgs) {
  for_pieces(a, threads, [](const UniqueArgs& own, Piece piece) { own.make_keys<Thread>(piece); });
}

CPU_KERNEL(spread_keys, UniqueArgs) {
  for_pieces(a, threads, [](const UniqueArgs& own, Piece piece) { own.spread_keys<Thread>(piece); });
}
