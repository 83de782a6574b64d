// Vector loads and stores on CUDA, and conversion between float and the stored types.
#pragma once

#include "common/cuda.cuh"

INLINE float to_float(float x) { return x; }
INLINE float to_float(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float to_float(Half x) {
#ifdef __CUDACC__
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
#else
  return float(__builtin_bit_cast(_Float16, x.bits));
#endif
}

// Rounds to nearest, ties to even.
template <class T>
INLINE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else if constexpr (kSame<T, Half>) {
    Half y;
#ifdef __CUDACC__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
    y.bits = __builtin_bit_cast(u16, _Float16(x));
#endif
    return y;
  } else {
    BFloat16 y;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
    const u32 bits = __float_as_uint(x);
    y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return y;
  }
}

// How an access treats the caches.
enum class Access {
  kPlain,
  kReadOnly,  // Nothing writes the data during this kernel.
  kStream,    // The data is not needed again soon, so it leaves the cache first.
  kCoherent,  // Another block of this kernel wrote the data, so a load bypasses L1.
};

template <int Bytes>
struct Word;
template <>
struct Word<1> { using Type = u8; };
template <>
struct Word<2> { using Type = u16; };
template <>
struct Word<4> { using Type = u32; };
template <>
struct Word<8> { using Type = uint2; };
template <>
struct Word<16> { using Type = uint4; };

// N elements, moved in accesses of up to 16 bytes. Addresses must be aligned to the size of one access.
template <class T, int N>
struct Pack {
  static constexpr int kBytes = sizeof(T) * N;
  static constexpr int kWords = (kBytes + 15) / 16;
  using Unit = typename Word<kBytes / kWords>::Type;

  union {
    Unit words[kWords];
    T items[N];
  };

  static INLINE Pack zeros() {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) pack.words[i] = Unit{};
    return pack;
  }

  template <Access How = Access::kPlain>
  static INLINE Pack load(const T* address) {
    const Unit* source = reinterpret_cast<const Unit*>(address);
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (How == Access::kPlain) pack.words[i] = source[i];
      if constexpr (How == Access::kReadOnly) pack.words[i] = __ldg(source + i);
      if constexpr (How == Access::kStream) pack.words[i] = __ldcs(source + i);
      if constexpr (How == Access::kCoherent) pack.words[i] = __ldcg(source + i);
    }
    return pack;
  }

  template <Access How = Access::kPlain>
  INLINE void store(T* address) const {
    Unit* target = reinterpret_cast<Unit*>(address);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (How == Access::kStream) {
        __stcs(target + i, words[i]);
      } else {
        target[i] = words[i];
      }
    }
  }

  // Element i as a float. Pairs of 16-bit elements are read as one word, which keeps them packed in registers.
  INLINE float get(int i) const {
    if constexpr (sizeof(T) == 2 && N > 1) {
      const u32 pair = reinterpret_cast<const u32*>(words)[i / 2];
      if constexpr (kSame<T, BFloat16>) return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
      return to_float(T{u16(i % 2 ? pair >> 16 : pair)});
    } else {
      return to_float(items[i]);
    }
  }

  // Rounds N floats to nearest.
  static INLINE Pack of(const float* values) {
    Pack pack;
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 2 && N > 1) {
      u32* pairs = reinterpret_cast<u32*>(pack.words);
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        if constexpr (kSame<T, Half>) {
          asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i / 2]) : "f"(values[i + 1]), "f"(values[i]));
        } else {
          asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i / 2]) : "f"(values[i + 1]), "f"(values[i]));
        }
      }
      return pack;
    }
#endif
#pragma unroll
    for (int i = 0; i < N; ++i) pack.items[i] = from_float<T>(values[i]);
    return pack;
  }
};
