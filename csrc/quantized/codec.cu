// Row-wise min-max quantization and its inverse on CUDA. A lane group takes a row, and a lane four columns at a time.
// Macros: ALIGNED, whether four values, and their codes, are each one aligned access.
#include "common/pack.cuh"

INLINE float as_header(float x) { return to_float(from_float<Half>(x)); }

INLINE float clamp(float x, float low, float high) {
  const float raised = x > low ? x : low;
  return raised < high ? raised : high;
}

#include "quantized/codec.h"

constexpr int kThreads = 256;
constexpr int kQuad = 4, kQuadBytes = kQuad * BITS / 8;
using Quad = Pack<VALUE, kQuad>;
using QuadCodes = Word<kQuadBytes>::Type;

// Rows may start at any address, so scale and bias move as bytes.
union Header {
  HEADER pair[2];
  u8 bytes[2 * sizeof(HEADER)];
};

struct Row {
  bool exists;
  i64 first, step, dim;
  VALUE* values;
  u8* packed;

  INLINE Row(const CodecArgs& a) {
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = thread >> a.group_bits;
    exists = row < a.rows;
    first = (thread - (row << a.group_bits)) * kQuad, step = kQuad << a.group_bits, dim = exists ? a.dim : 0;
    values = a.values + row * a.dim, packed = a.packed + row * a.stride;
  }

  INLINE int count(i64 column) const { return ALIGNED ? kQuad : int(lesser<i64>(kQuad, dim - column)); }

  // Past the end of the row, its last value repeats.
  INLINE Quad load(i64 column) const {
    if (ALIGNED) return Quad::load<Access::kReadOnly>(values + column);
    Quad quad;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) quad.items[i] = values[lesser(column + i, dim - 1)];
    return quad;
  }
};

CUDA_KERNEL(quantize_rows, CodecArgs, kThreads, 8) {
  const Row row(a);
  i32 low = a.dim ? 0x7fffffff : 0, high = a.dim ? ~low : 0;
  for (i64 column = row.first; column < row.dim; column += row.step) {
    const Quad quad = row.load(column);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const i32 key = sort_key(i32(__float_as_uint(quad.get(i))));
      low = lesser(low, key), high = greater(high, key);
    }
  }
  low = warp_reduce(low, 1, 1 << a.group_bits, [](i32 x, i32 y) { return lesser(x, y); });
  high = warp_reduce(high, 1, 1 << a.group_bits, [](i32 x, i32 y) { return greater(x, y); });
  const Scaling scaling(__uint_as_float(sort_key(low)), __uint_as_float(sort_key(high)), __uint_as_float(0x7fc00000u));

  if (row.exists && row.first == 0) {
    Header header = {{from_float<HEADER>(scaling.scale), from_float<HEADER>(scaling.bias)}};
#pragma unroll
    for (int i = 0; i < int(sizeof header); ++i) {
      const bool stray_nan = kSame<HEADER, Half> && scaling.scale != scaling.scale;  // CUDA's is not the CPU's 0x7e00.
      row.packed[a.header_at + i] = stray_nan ? i % 2 * 0x7e : header.bytes[i];
    }
  }
  for (i64 column = row.first; column < row.dim; column += row.step) {
    const Quad quad = row.load(column);
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < row.count(column)) codes |= (__float_as_uint(scaling.encode(quad.get(i))) & kTopCode) << i * BITS;
    }
    u8* target = row.packed + a.codes_at + column / kQuad * kQuadBytes;
    if (ALIGNED) {
      *reinterpret_cast<QuadCodes*>(target) = QuadCodes(codes);
    } else {
      for (int i = 0; 8 * i < row.count(column) * BITS; ++i) target[i] = u8(codes >> 8 * i);
    }
  }
}

CUDA_KERNEL(dequantize_rows, CodecArgs, kThreads, 8) {
  const Row row(a);
  if (!row.exists) return;
  Header header;
#pragma unroll
  for (int i = 0; i < int(sizeof header); ++i) header.bytes[i] = __ldg(row.packed + a.header_at + i);
  const float scale = to_float(header.pair[0]), bias = to_float(header.pair[1]);
#pragma unroll 4
  for (i64 column = row.first; column < row.dim; column += row.step) {
    const u8* source = row.packed + a.codes_at + column / kQuad * kQuadBytes;
    u32 codes = ALIGNED ? __ldg(reinterpret_cast<const QuadCodes*>(source)) : 0;
    for (int i = 0; !ALIGNED && 8 * i < row.count(column) * BITS; ++i) codes |= u32(__ldg(source + i)) << 8 * i;
    float values[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) values[i] = fmaf(float(codes >> i * BITS & kTopCode), scale, bias);
    if (ALIGNED) Quad::of(values).store(row.values + column);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (!ALIGNED && i < row.count(column)) row.values[column + i] = from_float<VALUE>(values[i]);
    }
  }
}
