// Float vectors for CPU kernels, as wide as the target's registers, with loads and stores that convert.
#pragma once

#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "common/base.h"

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = u32 __attribute__((vector_size(4 * kLanes)));
using Shorts = u16 __attribute__((vector_size(2 * kLanes)));

INLINE Words lane_numbers() {
  Words numbers;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

INLINE float sum(Floats x) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(x);
#else
  float total = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kLanes / 2; ++i) total += x[i] + x[i + kLanes / 2];
  return total;
#endif
}

INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// The first `count` lanes from memory; the others are 0.
template <class Vector>
INLINE Vector load_lanes(const void* address, int count) {
  Vector x = {};
  if (count == kLanes) {
    std::memcpy(&x, address, sizeof x);
    return x;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof x == 64) {
    return Vector(_mm512_maskz_loadu_epi32((1u << count) - 1, address));
  } else {
    return Vector(_mm256_maskz_loadu_epi16((1u << count) - 1, address));
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof x == 32) {
    return Vector(_mm256_maskload_epi32(static_cast<const int*>(address), __m256i(lane_numbers() < u32(count))));
  }
#endif
  std::memcpy(&x, address, count * sizeof x[0]);
  return x;
#endif
}

template <class Vector>
INLINE void store_lanes(void* address, Vector x, int count) {
  if (count == kLanes) {
    std::memcpy(address, &x, sizeof x);
    return;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof x == 64) {
    _mm512_mask_storeu_epi32(address, (1u << count) - 1, __m512i(x));
  } else {
    _mm256_mask_storeu_epi16(address, (1u << count) - 1, __m256i(x));
  }
#else
  std::memcpy(address, &x, count * sizeof x[0]);
#endif
}

INLINE Floats widen_half(Shorts x) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#else
  const Words bits = __builtin_convertvector(x, Words), magnitude = (bits & 0x7fff) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);  // Moves the exponent's bias, for subnormals too.
  return Floats((magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite) | (bits & 0x8000) << 16);
#endif
}

INLINE Shorts narrow_half(Floats x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words magnitude = Words(x) & 0x7fffffffu;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000u;  // Floats near 0.5 are 2^-24 apart too.
  const Words normal = (magnitude - 0x38000000u + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words special = 0x7c00 | (Words(magnitude > 0x7f800000u) & 0x200);
  const Words bits = magnitude >= 0x47800000u ? special : magnitude < 0x38800000u ? subnormal : normal;
  return __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), Shorts);
#endif
}

// Loads `count` elements as floats; the other lanes are 0.
template <class T>
INLINE Floats load(const T* address, int count = kLanes) {
  if constexpr (kSame<T, float>) {
    return load_lanes<Floats>(address, count);
  } else if constexpr (kSame<T, Half>) {
    return widen_half(load_lanes<Shorts>(address, count));
  } else {
    return Floats(__builtin_convertvector(load_lanes<Shorts>(address, count), Words) << 16);
  }
}

// Stores `count` elements, rounded to nearest.
template <class T>
INLINE void store(T* address, Floats x, int count = kLanes) {
  if constexpr (kSame<T, float>) {
    store_lanes(address, x, count);
  } else if constexpr (kSame<T, Half>) {
    store_lanes(address, narrow_half(x), count);
  } else {
    const Words rounded = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
    store_lanes(address, __builtin_convertvector(x != x ? Words{} + 0x7fff : rounded, Shorts), count);
  }
}
