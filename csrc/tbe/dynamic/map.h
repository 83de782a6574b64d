// The map of a dynamic table: which id owns each row, and a hash index from ids to rows.
//
// The index is open addressing over buckets of one memory sector. A slot holds a row and, in the bits to spare, a tag of
// its id's hash; the id itself is compared in the row's record. Each bucket counts the entries that have passed it, as
// in Folly's F14, so a removal leaves no tombstone. Timing may change where an entry lies, but never an answer.
#pragma once

#include "tbe/dynamic/shape.h"

enum Counter { kClock, kUsed, kCursor, kHits, kMisses, kAdmissions, kEvictions, kRefusals, kCounters };

constexpr int kSlots = 7, kRowsInBucket = 3;
constexpr int kStampBits = 36;
constexpr i64 kMostUses = (1 << 27) - 1;

struct alignas(16) Record {
  i64 id;     // -1 if the row is free.
  i64 score;  // The number of steps that have used it, above the number of the last.

  INLINE i64 stamp() const { return score & ((1ll << kStampBits) - 1); }
  INLINE i64 uses() const { return score >> kStampBits; }
};

struct alignas(16) Bucket {
  u32 slots[kSlots];  // 0, or the tag above the row plus 1.
  u32 passed;
};

// Many threads change one map on a GPU, and one thread on the CPU.
#ifndef CUDA_KERNEL
template <class T>
INLINE T atomicExch(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}
template <class T>
INLINE T atomicAdd(T* address, T value) { return atomicExch(address, T(*address + value)); }
template <class T>
INLINE T atomicMax(T* address, T value) { return atomicExch(address, greater(*address, value)); }
template <class T>
INLINE T atomicCAS(T* address, T expected, T value) { return atomicExch(address, *address == expected ? value : *address); }
#endif

// Spreads the top half of a hash over [0, size).
INLINE u32 spread(u64 hash, u32 size) { return u32((hash >> 32) * size >> 32); }

struct Map {
  MapShape shape;
  i64* counters;

  INLINE Record* records() const { return reinterpret_cast<Record*>(counters + kCounters); }
  INLINE Bucket* buckets() const { return reinterpret_cast<Bucket*>(records() + shape.rows + shape.rows % 2); }
  INLINE u64* sightings() const { return reinterpret_cast<u64*>(buckets() + shape.buckets); }

  INLINE u32 home(i64 id) const { return spread(mix(id), shape.buckets); }
  INLINE u32 tag(i64 id) const { return u32(mix(id)) & ~shape.row_mask; }
  INLINE u32 after(u32 bucket) const { return bucket + 1 == shape.buckets ? 0 : bucket + 1; }
  INLINE bool is_live(const Record& record, i64 clock) const { return record.stamp() + shape.ttl > clock; }

  // The least row from `low` on that the bucket holds under `tag`, or `rows`. All lanes then read their records at once.
  INLINE u32 candidate(const Bucket& bucket, u32 tag, u32 low) const {
    u32 distance = shape.rows - low;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) distance = lesser(distance, (bucket.slots[k] ^ tag) - 1 - low);
    return low + distance;
  }

  // The row of `id`, whose record it gives too, or -1. It may have expired.
  INLINE i32 find(i64 id, Record& record) const {
    const u32 own = tag(id);
    for (u32 at = home(id), probes = 0; probes < shape.buckets; at = after(at), ++probes) {
      const Bucket bucket = buckets()[at];
      for (u32 row = candidate(bucket, own, 0); row < shape.rows; row = candidate(bucket, own, row + 1)) {
        record = records()[row];
        if (record.id == id) return i32(row);
      }
      if (bucket.passed == 0) break;
    }
    return -1;
  }

  // Threads may insert and remove at once, for different rows, while none finds. An insertion then meets at most the old
  // and the new entry of each row, which leaves it a slot.
  INLINE void insert(i64 id, u32 row) const {
    const u32 entry = tag(id) | (row + 1);
    for (u32 at = home(id), probes = 0; probes < shape.buckets; at = after(at), ++probes) {
      const Bucket bucket = buckets()[at];
#pragma unroll
      for (int k = 0; k < kSlots; ++k) {
        if (bucket.slots[k] == 0 && atomicCAS(buckets()[at].slots + k, 0u, entry) == 0) return;
      }
      atomicAdd(&buckets()[at].passed, 1u);
    }
  }

  INLINE void remove(i64 id, u32 row) const {
    const u32 entry = tag(id) | (row + 1);
    for (u32 at = home(id), probes = 0; probes < shape.buckets; at = after(at), ++probes) {
      const Bucket bucket = buckets()[at];
      int slot = -1;
#pragma unroll
      for (int k = 0; k < kSlots; ++k) slot = bucket.slots[k] == entry ? k : slot;
      if (slot >= 0) return void(atomicExch(buckets()[at].slots + slot, 0u));
      atomicAdd(&buckets()[at].passed, ~0u);
    }
  }

  // Gives `row` to the record's id, or frees it for the id -1.
  INLINE void assign(u32 row, Record record) const {
    if (const i64 old = records()[row].id; old != -1) remove(old, row);
    records()[row] = record;
    if (record.id != -1) insert(record.id, row);
  }
};
static_assert(2 * kRowsInBucket < kSlots);

// Those of a module.
struct Maps {
  const MapShape* shapes;  // Of each table.
  i64* words;

  INLINE Map of(i64 table) const { return {shapes[table], words + shapes[table].start}; }
};
