// Pooled forward, v2: the work is cut by column slice and by lookups.
#include "tbe/lookup.cuh"
#include "tbe/pooled.cuh"

constexpr int kPooledBlocks = 8;  // Resident on a multiprocessor.

CUDA_KERNEL(tbe_forward_v2_plan, LookupArgs, kPlanThreads, 1) { plan_shares<FloatFormat>(a); }

CUDA_KERNEL(tbe_forward_v2, LookupArgs, kThreads, kPooledBlocks) { forward_pooled<FloatFormat>(a); }
