// Reads packed rows for tbe/stream.cuh: how the lanes of a warp share one, and decode it.
//
// A lane holds 16 columns of an integer row or 8 of a float row, in chunks of 8 (or one word, if that is more).
// Neighbouring lanes hold neighbouring chunks. Integer rows are read in 4-byte words: padding them for wider loads
// takes memory, and on an H100 gains nothing.
// Macros: KINDS, a bit for each `Storage::kind` in this module; OUTPUT_VECTOR, a power of two that divides every dim.
#pragma once

#include "common/pack.cuh"
#include "quantized/lookup.h"
#include "tbe/stream.cuh"

constexpr int kMostColumns = 16, kFloatColumns = 8;

template <int Kind>
struct Lane {
  static constexpr int kFormat = Kind / 2, kBits = element_bits(kFormat);
  static constexpr bool kInteger = is_integer(kFormat);
  static constexpr int kColumns = kInteger ? kMostColumns : kFloatColumns;
  static constexpr int kChunkColumns = greater(8, 32 / kBits), kChunks = kColumns / kChunkColumns;
  static constexpr int kChunkWords = kChunkColumns * kBits / 32, kLoadWords = Kind % 2 ? 4 : 1;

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

// A lane's part of a row, as stored. kNoRow gives zeros: for integers, the codes of row 0 with a scale and a bias of 0.
template <int Kind>
struct Fragment {
  using L = Lane<Kind>;
  using Load = Pack<u32, L::kLoadWords>;
  u32 words[L::kChunks * L::kChunkWords], header;

  INLINE void load(const L& lane, u32 row) {
    *this = {};
    if (!L::kInteger && row == kNoRow) return;
    const u8* start = advanced(lane.table, greater(i32(row), 0), lane.stride);
    if (L::kInteger && row != kNoRow) header = __ldg(reinterpret_cast<const u32*>(start));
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

  static constexpr int kColumns = L::kColumns;

  float terms[kColumns] = {};
  float bias = 0.0f;

  static INLINE Sum of(const Fragment<Kind>& fragment) {
    Sum sum;
    sum.add(fragment, 1.0f);
    return sum;
  }

  // Where the code of column e is read in its word. The top byte, which would reach the exponent, is moved down first.
  static INLINE constexpr int place(int e) { return e * L::kBits % 32 % (WEIGHTED ? 16 : 24); }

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
    if constexpr (L::kFormat == kFp32) {
      return __uint_as_float(word);
    } else if constexpr (L::kFormat == kFp16) {
      return to_float(Half{u16(e % 2 ? word >> 16 : word)});
    } else if constexpr (L::kFormat == kBf16) {
      return __uint_as_float(e % 2 ? word & 0xffff0000u : word << 16);
    } else {
      const u32 code = word >> (e * L::kBits % 32 - place(e)) & ((1u << L::kBits) - 1) << place(e);
      return WEIGHTED ? __uint_as_float(code | 0x4b000000u) - 0x1p23f : __uint_as_float(code);
    }
  }
};

template <int Kind>
struct PackedReader {
  using Piece = Fragment<Kind>;
  using Sum = ::Sum<Kind>;
  static constexpr int kDepth = Lane<Kind>::kFormat == kFp32 ? 2 : 4;  // Rows that a lane group has in flight.
  static constexpr bool kInWords = true;

  const LookupArgs& a;
  const Feature feature;
  const int group_bits;
  const Lane<Kind> lane;

  INLINE u32 place(i64 id, u32 position) const { return a.lookups.row(id, position, feature); }

  INLINE void load(Piece* pieces, const u32* rows, u32) const {
#pragma unroll
    for (int k = 0; k < kDepth; ++k) pieces[k].load(lane, rows[k]);
  }

  INLINE void store(OUTPUT* row, const Sum& sum, float factor) const { sum.store(row, lane, factor); }
};

struct PackedFormat {
  static constexpr int kMostColumns = ::kMostColumns;

  static INLINE RowShape shape(const LookupArgs& a, int feature) {
    return {a.storage[feature].group_bits, a.storage[feature].slices};
  }

  // Enough lanes for any kind of row in the module.
  static INLINE int unpooled_group_bits(int dim) {
    constexpr u32 kIntegerKinds = 1 << 2 * kInt8 | 1 << 2 * kInt4 | 1 << 2 * kInt2;
    return lesser(32 - __clz(u32(dim - 1) / (KINDS & ~kIntegerKinds ? kFloatColumns : kMostColumns)), 5);
  }

  static INLINE bool are_alike(const LookupArgs& a, int one, int other) {
    return !(KINDS & (KINDS - 1)) || a.storage[one].kind == a.storage[other].kind;
  }

  template <class Body>
  static INLINE void with_reader(const LookupArgs& a, int number, int bits, int slice, Body body) {
    const Feature feature = a.layout.features[number];
    const Storage storage = a.storage[number];
    with_number<KINDS>(storage.kind, [&](auto kind) {
      body(PackedReader<decltype(kind)::kValue>{a, feature, bits, {a.weight, storage, feature.dim, bits, slice}});
    });
  }
};
