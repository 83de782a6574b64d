// Types and integer helpers shared by the CPU and CUDA kernels. NVRTC has no standard library, so this uses none.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#define INLINE inline __attribute__((always_inline))
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// A launcher names the fields of a kernel's struct, and defines CHECK_FIELDS(A) as a CHECK_FIELD for each and a
// CHECK_COUNT. So all kernels of a file take one struct.
#ifndef CHECK_FIELDS
#define CHECK_FIELDS(A)
#endif
#ifdef __CUDACC__
#define OFFSET_OF(A, field) ((u64)__INTADDR__(&((A*)0)->field))
#else
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
#define OFFSET_OF(A, field) __builtin_offsetof(A, field)
#endif
#define CHECK_FIELD(A, field, number)                                          \
  static_assert(OFFSET_OF(A, field) == 8 * number && sizeof(((A*)0)->field) == 8, \
                "the launcher has " #field " as 8-byte field " #number ", but the struct does not");
#define CHECK_COUNT(A, count) static_assert(sizeof(A) == 8 * count, "the struct has fields that the launcher lacks");

struct Half {
  u16 bits;
};

struct BFloat16 {
  u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// The first i in [low, high) for which `holds(i)`, or `high`. If `holds` is not monotone, some i in [low, high].
template <class T, class Predicate>
INLINE T first_true(T low, T high, Predicate holds) {
  while (low < high) {
    const T middle = low + (high - low) / 2;
    if (holds(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Scrambles 32 bits, one to one. U is u32 or a vector of them.
template <class U>
INLINE U scramble(U x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}
