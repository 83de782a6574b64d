// What the CPU kernels need of a compiler and its libraries. A compiler that fails on this cannot serve; one that fails
// only on a kernel has found a fault in that kernel. So this includes none of our headers.
#include <cstring>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

extern "C" {
void (*start_threads)() = nullptr;  // The loader looks for it in every library.
}

using Floats = float __attribute__((vector_size(16)));
using Ints = int __attribute__((vector_size(16)));

template <class T>
T twice(T x) {
  if constexpr (std::is_integral_v<T>) {
    return x << 1;
  } else {
    return x + x;
  }
}

extern "C" int probe(const float* values, int count) {
  try {
    std::vector<int> sums(count);
    const std::unique_ptr<int[]> taken(new int[count]());
    Floats x;
    std::memcpy(&x, values, sizeof x);
    const Ints whole = __builtin_convertvector(x > 0 ? twice(x) : x, Ints);
#pragma omp simd
    for (int i = 0; i < count; ++i) sums[i] = twice(whole[i % 4]);
    return sums[__atomic_fetch_add(&taken[0], 1, __ATOMIC_RELAXED)];
  } catch (const std::bad_alloc&) {
    return 0;
  }
}
