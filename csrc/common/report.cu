// Reports a fault that PyTorch ops have found, from inside a CUDA graph.
#include "common/cuda.cuh"
#include "common/fault.h"

struct ReportArgs {
  const u8* flag;
  Fault* fault;
  i64 code;
};

CUDA_KERNEL(report_if, ReportArgs, 32, 1) {
  if (threadIdx.x == 0 && *a.flag) report(a.fault, a.code, 0, 0);
}
