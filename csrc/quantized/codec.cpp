// Row-wise min-max quantization and its inverse on the CPU.
#include "common/cpu.h"
#include "quantized/codes.h"

INLINE float as_header(float x) { return widen_half(narrow_half(x - Floats{}))[0]; }

INLINE Floats clamp(Floats x, Floats low, Floats high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(_mm512_max_ps(x, low), high);
#elif defined(__AVX2__)
  return _mm256_min_ps(_mm256_max_ps(x, low), high);
#else
  const Floats raised = x > low ? x : low;
  return raised < high ? raised : high;
#endif
}

#include "quantized/codec.h"

namespace {

constexpr int kVectorBytes = kLanes * BITS / 8;
constexpr i64 kBytesAhead = 2048;  // Rows are read in bursts, which the hardware's prefetcher follows poorly.

template <class Body>
INLINE void for_each_row(const CodecArgs& a, int threads, Body body) {
  const i64 each = greater<i64>(1, 32768 / (a.dim + 16));
  parallel_for(threads, ceil_div(a.rows, each), [&](i64 task) {
    const CodecArgs own = a;  // Byte stores cannot change a copy, so it stays in registers.
    for (i64 row = task * each; row < lesser(own.rows, (task + 1) * each); ++row) {
      u8* packed = own.packed + row * own.stride;
      body(own.values + row * own.dim, packed + own.codes_at, packed + own.header_at, own.dim);
    }
  });
}

INLINE Scaling scaling_of(const VALUE* values, i64 dim) {
  Ints low = Ints{} + 0x7fffffff, high = ~low;
  const auto include = [&](Ints keys) { low = keys < low ? keys : low, high = keys > high ? keys : high; };
  i64 column = 0;
#pragma GCC unroll 4
  for (; column + kLanes <= dim; column += kLanes) include(sort_key(Ints(load(values + column))));
  if (column < dim || dim == 0) {
    const Ints keys = sort_key(Ints(load(values + column, dim - column)));
    include(lane_numbers() < u32(dim - column) ? keys : Ints{} + keys[0]);
  }
#pragma GCC unroll 4
  for (int step = kLanes / 2; step > 0; step /= 2) {
    Ints other_low, other_high;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) other_low[i] = low[i ^ step], other_high[i] = high[i ^ step];
    low = other_low < low ? other_low : low, high = other_high > high ? other_high : high;
  }
  return Scaling(Floats(sort_key(low))[0], Floats(sort_key(high))[0], __builtin_nanf(""));
}

}  // namespace

CPU_KERNEL(quantize_rows, CodecArgs) {
  for_each_row(a, threads, [](const VALUE* values, u8* codes, u8* header, i64 dim) {
    prefetch(reinterpret_cast<const void*>(u64(values) + kBytesAhead), lesser<i64>(dim * sizeof(VALUE), kBytesAhead));
    const Scaling scaling = scaling_of(values, dim);
    HEADER pair[kLanes];
    store(pair, Floats{scaling.scale, scaling.bias});
    std::memcpy(header, pair, 2 * sizeof(HEADER));
    i64 column = 0;
#pragma GCC unroll 4
    for (; column + kLanes <= dim; column += kLanes, codes += kVectorBytes) {
      store_codes<BITS>(codes, Words(scaling.encode(load(values + column))) & kTopCode);
    }
    if (const u32 tail = dim - column) {
      const Words last = Words(scaling.encode(load(values + column, tail))) & kTopCode;
      u8 bytes[kVectorBytes];
      store_codes<BITS>(bytes, lane_numbers() < tail ? last : Words{});
      std::memcpy(codes, bytes, ceil_div<u32>(tail * BITS, 8));
    }
  });
}

CPU_KERNEL(dequantize_rows, CodecArgs) {
  for_each_row(a, threads, [](VALUE* values, const u8* codes, const u8* header, i64 dim) {
    Floats pair;
    if constexpr (kSame<HEADER, float>) {
      pair = Floats{read<float>(header), read<float>(header + 4)};
    } else {
      using Pairs = u32 __attribute__((vector_size(2 * kLanes)));
      pair = widen_half(Shorts(Pairs{} + read<u32>(header)));
    }
    const float scale = pair[0], bias = pair[1];
    const auto decode = [&](const u8* bytes) {
      Floats x = load_codes<BITS>(bytes);
#if defined(__AVX512F__)
      return Floats(_mm512_fmadd_ps(x, scale - Floats{}, bias - Floats{}));
#elif defined(__AVX2__)
      return Floats(_mm256_fmadd_ps(x, scale - Floats{}, bias - Floats{}));
#else
      for (int i = 0; i < kLanes; ++i) x[i] = __builtin_fmaf(x[i], scale, bias);
      return x;
#endif
    };
    constexpr int kReach = greater(kLanes, 32 / BITS);  // The codes that one load touches.
    i64 column = 0;
#pragma GCC unroll 4
    for (; column + kReach <= dim; column += kLanes, codes += kVectorBytes) store(values + column, decode(codes));
    for (; column < dim; column += kLanes, codes += kVectorBytes) {
      const int lanes = lesser<i64>(kLanes, dim - column);
      u8 bytes[greater(4, kVectorBytes)] = {};
      std::memcpy(bytes, codes, ceil_div(lanes * BITS, 8));
      store(values + column, decode(bytes), lanes);
    }
  });
}
