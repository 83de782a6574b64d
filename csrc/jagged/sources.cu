// See sources.h.
#include "jagged/sources.h"
#include "jagged/resolve_rows.cuh"

CUDA_KERNEL(write_sources, Args, kThreads, 6) {
  __shared__ i64 sources[kMaxRows];
  if (check_share(a.map, a.fault, a.checkers)) return;
  const i64 first = (blockIdx.x - a.checkers) * a.tile;
  const int rows = lesser(a.tile, a.rows - first);
  resolve_rows(a.map, first, rows, sources, nullptr);
  for (int i = threadIdx.x; i < rows; i += kThreads) a.out[first + i] = sources[i] < 0 ? a.missing : sources[i];
}
