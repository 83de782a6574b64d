// What the CUDA kernels need of NVRTC, as probe.cpp is for the CPU. It includes none of our headers.
struct Args {
  unsigned* out;
};

static_assert((unsigned long long)__INTADDR__(&((Args*)0)->out) == 0);

extern "C" __global__ void probe(const __grid_constant__ Args a) {
  const auto peers = [](auto x) { return __match_any_sync(0xffffffffu, x); };
  __builtin_assume(__isGlobal(a.out));
  if constexpr (sizeof a == 8) *a.out = peers(threadIdx.x);
}
