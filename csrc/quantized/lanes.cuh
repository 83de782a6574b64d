// How the lanes of a warp share a packed row, and decode it.
//
// A lane holds 16 columns of an integer row or 8 of a float row, in chunks of 8 (or one word, if that is more).
// Neighbouring lanes hold neighbouring chunks. Integer rows are read in 4-byte words: padding them for wider loads
// takes memory, and on an H100 gains nothing.
// Macros: KINDS, a bit for each `Storage::kind` in this module; OUTPUT_VECTOR, a power of two that divides every dim.
#pragma once

#include "common/pack.cuh"
#include "quantized/lookup.h"

constexpr int kMostColumns = 16, kFloatColumns = 8;

template <int Kind>
struct Lane {
  static constexpr int kFormat = Kind / 2, kBits = element_bits(kFormat);
  static constexpr bool kInteger = is_integer(kFormat);
  static constexpr int kColumns = kInteger ? kMostColumns : kFloatColumns;
  static constexpr int kChunkColumns = greater(8, 32 / kBits), kChunks = kColumns / kChunkColumns;
  static constexpr int kChunkWords = kChunkColumns * kBits / 32, kLoadWords = Kind % 2 ? 4 : 1;
  static constexpr int kDepth = kFormat == kFp32 ? 2 : 4;  // Rows that a lane group has in flight.

  int first, step, dim;
  u32 stride;
  const u8* table;
  u32 chunks[kChunks];  // Bytes into a row. A chunk past the row reads the first one instead, and is never stored.

  INLINE Lane(const u8* weight, const Storage& storage, int dim, int group_bits, int slice)
      : first(slice * kColumns * kWarp + (lane_id() & ((1 << group_bits) - 1)) * kChunkColumns),
        step(kChunkColumns << group_bits),
        dim(dim),
        stride(storage.stride),
        table(computed_once(weight + storage.start)) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = (kInteger ? kHeaderBytes : 0) + (column(i) < dim ? u32(column(i)) * kBits / 8 : 0);
    }
  }

  INLINE int column(int chunk) const { return first + chunk * step; }
};

// A lane's part of a row, as stored. kNoRow gives zeros.
template <int Kind>
struct Fragment {
  using L = Lane<Kind>;
  using Load = Pack<u32, L::kLoadWords>;
  u32 words[L::kChunks * L::kChunkWords], header;

  INLINE void load(const L& lane, u32 row) {
    *this = {};
    if (row == kNoRow) return;
    const u8* start = lane.table + u64(row) * lane.stride;
    if (L::kInteger) header = __ldg(reinterpret_cast<const u32*>(start));
#pragma unroll
    for (int w = 0; w < L::kChunks * L::kChunkWords; w += L::kLoadWords) {
      const u32* chunk = reinterpret_cast<const u32*>(start + lane.chunks[w / L::kChunkWords]);
      const Load loaded = Load::template load<Access::kReadOnly>(chunk + w % L::kChunkWords);
#pragma unroll
      for (int i = 0; i < L::kLoadWords; ++i) words[w + i] = loaded.items[i];
    }
  }
};

// A lane's part of a sum of rows.
//
// Converting an integer to a float takes eight times as long as a multiplication, so a code is only masked where it
// lies in its word, and read as a subnormal float: code * 2^(place - 149). That is exact, and `total` undoes the
// power of two. Per-sample weights may need the whole range of exponents, so with them a code is first made normal.
template <int Kind>
struct Sum {
  using L = Lane<Kind>;
  static constexpr float kLift = WEIGHTED ? 1.0f : 0x1p75f, kUnit = WEIGHTED ? 1.0f : 0x1p74f;

  float terms[L::kColumns] = {};
  float bias = 0.0f;

  // Where the code of column e is read in its word. The upper half of the word is moved down first.
  static INLINE constexpr int place(int e) { return e * L::kBits % 16; }

  INLINE void add(const Fragment<Kind>& fragment, float weight) {
    float scale = weight;
    if constexpr (L::kInteger) {
      scale *= to_float(Half{u16(fragment.header)}) * kLift;
      bias += weight * to_float(Half{u16(fragment.header >> 16)});
    }
#pragma unroll
    for (int e = 0; e < L::kColumns; ++e) terms[e] += scale * element(fragment.words[e * L::kBits / 32], e);
  }

  INLINE float total(int e) const { return L::kInteger ? terms[e] * (kUnit / float(1 << place(e))) + bias : terms[e]; }

  // The terms, with the bias moved into them. Apart, the two grow with opposite signs, and a long bag would lose digits.
  INLINE float* settled() {
#pragma unroll
    for (int e = 0; L::kInteger && e < L::kColumns; ++e) terms[e] += bias * (float(1 << place(e)) / kUnit);
    bias = 0.0f;
    return terms;
  }

  INLINE void store(OUTPUT* row, const L& lane, float factor) const {
    constexpr int kVector = lesser(L::kChunkColumns, OUTPUT_VECTOR);
#pragma unroll
    for (int e = 0; e < L::kColumns; e += kVector) {
      float values[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = total(e + i) * factor;
      const int column = lane.column(e / L::kChunkColumns) + e % L::kChunkColumns;
      if (column < lane.dim) Pack<OUTPUT, kVector>::of(values).template store<Access::kStream>(row + column);
    }
  }

 private:
  static INLINE float element(u32 word, int e) {
    const u32 half = e * L::kBits % 32 < 16 ? word : word >> 16;
    if constexpr (L::kFormat == kFp32) {
      return __uint_as_float(word);
    } else if constexpr (L::kFormat == kFp16) {
      return to_float(Half{u16(half)});
    } else if constexpr (L::kFormat == kBf16) {
      return __uint_as_float(e % 2 ? word & 0xffff0000u : word << 16);
    } else {
      const u32 code = half & ((1u << L::kBits) - 1) << place(e);
      return WEIGHTED ? __uint_as_float(code | 0x4b000000u) - 0x1p23f : __uint_as_float(code);
    }
  }
};
