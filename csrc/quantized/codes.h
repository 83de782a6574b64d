// Moves integer codes between packed bytes and vectors, for the CPU kernels.
#pragma once

#include "common/simd.h"

using Ints = i32 __attribute__((vector_size(4 * kLanes)));

template <class T>
INLINE T read(const u8* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// kLanes codes of `Bits` bits, as floats. It reads at least 4 bytes.
template <int Bits>
INLINE Floats load_codes(const u8* address) {
#if defined(__AVX512F__)
  if constexpr (Bits == 8) return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(read<__m128i>(address)));
#elif defined(__AVX2__)
  if constexpr (Bits == 8) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(address))));
  }
#endif
  Words words = Words{} + read<u32>(address);
  if constexpr (Bits * kLanes > 32) words = lane_numbers() < 32 / Bits ? words : Words{} + read<u32>(address + 4);
  words >>= lane_numbers() * Bits % 32;
#if defined(__AVX512F__)
  // A permutation looks only at the lowest 4 bits, so it masks and converts at once.
  return _mm512_permutexvar_ps(__m512i(words), __builtin_convertvector(Ints(lane_numbers() % (1 << Bits)), Floats));
#else
  return __builtin_convertvector(Ints(words & ((1 << Bits) - 1)), Floats);
#endif
}

// Writes kLanes codes, which is kLanes * Bits / 8 bytes.
template <int Bits>
INLINE void store_codes(u8* address, Words codes) {
#if defined(__AVX2__)
#if defined(__AVX512F__)
  __m128i packed = _mm512_cvtepi32_epi8(__m512i(codes));
#else
  const __m256i all = __m256i(codes);
  __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  packed = _mm_packus_epi16(packed, packed);
#endif
#pragma GCC unroll 2
  for (int held = Bits; held < 8; held *= 2) {  // Each round joins neighbouring bytes.
    packed = _mm_maddubs_epi16(packed, _mm_set1_epi16(1 | 256 << held));
    packed = _mm_packus_epi16(packed, packed);
  }
#else
  u32 packed = 0;
  for (int i = 0; i < kLanes; ++i) packed |= codes[i] << Bits * i;
#endif
  std::memcpy(address, &packed, kLanes * Bits / 8);
}
