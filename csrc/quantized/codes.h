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
  u64 bytes[2] = {};
#if defined(__AVX512F__)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes), _mm512_cvtepi32_epi8(__m512i(codes)));
#elif defined(__AVX2__)
  const __m256i all = __m256i(codes);
  const __m128i pairs = _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  bytes[0] = _mm_cvtsi128_si64(_mm_packus_epi16(pairs, pairs));
#else
  for (int i = 0; i < kLanes; ++i) bytes[0] |= u64(codes[i]) << 8 * i;
#endif
#pragma GCC unroll 2
  for (int i = 0; i < kLanes; i += 8) {
    u64 x = bytes[i / 8];
    if constexpr (Bits == 4) {
      x = (x | x >> 4) & 0x00ff00ff00ff00ffull;
      x = (x | x >> 8) & 0x0000ffff0000ffffull;
      x |= x >> 16;
    } else if constexpr (Bits == 2) {
      x = (x | x >> 6) & 0x000f000f000f000full;
      x = (x | x >> 12) & 0x000000ff000000ffull;
      x |= x >> 24;
    }
    std::memcpy(address + i * Bits / 8, &x, lesser(kLanes, 8) * Bits / 8);
  }
}
