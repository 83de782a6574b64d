// What never changes about a dynamic table, and the initial values of its ids. opspack/tbe/dynamic/layout.py packs it.
#pragma once

#include "common/base.h"

struct MapShape {
  i64 start;  // Its first word among those of all maps.
  i64 ttl;
  u64 key;  // From the seed and the table's name.
  u32 rows;
  u32 row_mask;  // The bits that `rows` itself needs.
  u32 buckets;   // 0 for an ordinary table, which has no map.
  u32 sighting_buckets;
  float unit;  // Of initial values. It has 7 significant bits, so they are exact in fp32.
  i32 min_count;
  i32 lfu;
  i32 frozen;
};

// In place of a row: the id has none, and reads as its initial values.
constexpr i32 kFresh = -2;

// The finaliser of SplitMix64. It is one to one.
INLINE u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// A *located* batch is three planes of `count` words: the rows, and the low and the high halves of the ids.
INLINE i64 located_id(const i32* planes, i64 count, i64 position) {
  return i64(u64(u32(planes[2 * count + position])) << 32 | u32(planes[count + position]));
}

// An id's initial values: odd multiples of the unit, up to 65535 either way. U is u32 or a vector of them.
struct Initial {
  u32 first, stride;
  float unit;

  INLINE Initial(const MapShape& shape, i64 id) : unit(shape.unit) {
    const u64 hash = mix(u64(id) ^ shape.key);
    first = u32(hash), stride = u32(hash >> 32) | 1;
  }

  // Of the column `2 * pair + half`, plus 65536.
  template <class U>
  INLINE U multiple(U pair, U half) const {
    return (scramble(pair * stride + first) >> (half << 4) & 0xffffu) << 1 | 1u;
  }

  INLINE float at(u32 pair, u32 half) const { return float(i32(multiple(pair, half)) - 65536) * unit; }
};
