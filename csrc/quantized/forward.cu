// Pooled forward over packed rows.
#include "quantized/lanes.cuh"
#include "tbe/pooled.cuh"

constexpr int kPooledBlocks = 7;  // Resident on a multiprocessor. One more would spill registers in the inner loop.

CUDA_KERNEL(quantized_forward_plan, LookupArgs, kPlanThreads, 1) { plan_shares<PackedFormat>(a); }

CUDA_KERNEL(quantized_forward, LookupArgs, kThreads, kPooledBlocks) { forward_pooled<PackedFormat>(a); }
