// Gather of packed rows, without pooling.
#include "quantized/lanes.cuh"
#include "tbe/unpooled.cuh"

CUDA_KERNEL(quantized_forward_unpooled, LookupArgs, kThreads, 6) { forward_unpooled<PackedFormat>(a); }
