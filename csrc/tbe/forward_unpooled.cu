// Gather of float rows, without pooling.
#include "tbe/lookup.cuh"
#include "tbe/unpooled.cuh"

CUDA_KERNEL(tbe_forward_unpooled, LookupArgs, kThreads, 6) { forward_unpooled<FloatFormat>(a); }
