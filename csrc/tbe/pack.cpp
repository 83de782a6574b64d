// CPU entry point of pack.h. A task takes an equal share of one feature's ids and of its bags.
#include "tbe/pack.h"

#include "common/cpu.h"

CPU_KERNEL(tbe_pack, PackArgs) {
  Packer packers[kMaxInputs];
  const u32 start = a.start();
  u32 end = start;
  for (int own = 0; own < a.count; ++own) {
    packers[own] = Packer::of(a, own);
    packers[own].place(a, end);
    packers[own].write_edges(a);
    end = packers[own].packed.end;
  }
  const i64 cuts = end - start + a.count * a.batch < 32768 ? 1 : threads;
  parallel_for(cuts, a.count * cuts, [&](i64 task) {
    const Packer p = packers[task / cuts];
    const i64 cut = task % cuts;
    const auto share = [&](i64 size) { return Range{u32(size * cut / cuts), u32(size * (cut + 1) / cuts)}; };
    const Range bags = share(a.batch), ids = share(p.packed.size());
    for (u32 bag = bags.begin; bag < bags.end && (POOLED || p.input.offsets != nullptr); ++bag) {
      const Range range = p.write_bag(a, bag, true);
      if (MEAN) p.write_mean(a, range, 1, p.count_kept(range, 1));
    }
    for (u32 at = p.packed.begin + ids.begin; at < p.packed.begin + ids.end; ++at) p.write_id(a, at, p.id(at));
  });
  for (u32 at = end; at < a.stop(end); ++at) a.pad(at);
}
