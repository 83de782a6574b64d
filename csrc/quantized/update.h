// In-place row updates: the arguments, and the checks that the CPU and CUDA kernels share.
// Macros: INDEX and TABLE, the types of row numbers and table numbers.
#pragma once

#include "common/fault.h"
#include "quantized/formats.h"

// Counted from UpdateArgs::first_code. opspack/quantized/faults.py words them.
enum UpdateFault { kBadTable, kBadDescription, kBadRow, kPayloadOutside, kPayloadSize, kBadCacheRow };

enum Placement { kOnDevice, kManaged, kManagedCaching, kOnHost };  // With FBGEMM's numbers.

// A table that rows are written to.
struct Target {
  u8* data;
  i64 rows;    // -1 if its description is bad.
  i64 stride;  // From row to row.
  i64 bytes;   // That are copied for a row.
  i64 cached;
};

// Tables as FBGEMM describes them. Entries with one offset and one buffer are one table.
struct Description {
  u8* buffers[2];  // dev_weights and uvm_weights.
  i64 buffer_bytes[2];
  const i32* placements;
  const i64* offsets;
  const u8* formats;
  const i32* dim_offsets;
  const i64* rows;  // If null, a table ends where the next starts.
  i64 count;
  i64 home;  // The placement that stands for dev_weights.
  i64 row_alignment;

  INLINE int buffer(i64 table) const { return placements[table] != home; }

  // `next` is the least greater offset in the table's buffer, if there is one, or else any past the buffer's end.
  INLINE Target target(i64 table, i64 next) const {
    const i64 start = offsets[table], end = lesser(next, buffer_bytes[buffer(table)]);
    const i64 dim = i64(dim_offsets[table + 1]) - dim_offsets[table];
    if (formats[table] > kFp8 || dim <= 0 || start < 0 || start > end) return {nullptr, -1, 0, 0, 0};
    const i64 bytes = ceil_div(row_bytes(formats[table], dim), row_alignment) * row_alignment;
    const i64 room = (end - start) / bytes;
    const i64 usable = rows ? greater<i64>(0, lesser(room, rows[table])) : room;
    return {buffers[buffer(table)] + start, usable, bytes, bytes, placements[table] == kManagedCaching};
  }
};

struct Move {
  u8* to;  // Null for a bad update.
  const u8* from;
  i64 bytes;
  u8* cache;  // A second target, or null.
};

struct UpdateArgs {
  Description tables;  // With a count of 0, all updates go to `only`.
  Target only;
  const TABLE* table_numbers;
  const INDEX* rows;
  i64 count;
  const u8* payload;
  i64 payload_bytes;
  i64 payload_stride;          // For `only`.
  const i64* payload_offsets;  // For `tables`.
  i64 has_ends;                // Whether payload_offsets has count + 1 entries, so that each update has a size.
  u8* cache;
  i64 cache_rows, cache_stride;
  const i32* cache_locations;
  Fault* faults;
  i64 first_code;

  // What update n copies, if it is good. Otherwise it is reported.
  INLINE Move move(const Target* targets, i64 n) const {
    const auto refuse = [&](int code, i64 value) {
      report(faults, first_code + code, n, value);
      return Move{};
    };
    const i64 row = rows[n];
    if (tables.count == 0) {
      if (u64(row) >= u64(only.rows)) return refuse(kBadRow, row);
      return {only.data + row * only.stride, payload + n * payload_stride, only.bytes, nullptr};
    }
    const i64 table = table_numbers[n], start = payload_offsets[n];
    if (u64(table) >= u64(tables.count)) return refuse(kBadTable, table);
    const Target& target = targets[table];
    if (row < 0 || row >= target.rows) return target.rows < 0 ? refuse(kBadDescription, table) : refuse(kBadRow, row);
    if (start < 0 || start > payload_bytes - target.bytes) return refuse(kPayloadOutside, start);
    if (has_ends && payload_offsets[n + 1] != start + target.bytes) return refuse(kPayloadSize, target.bytes);
    u8* cached = nullptr;
    if (cache_locations && target.cached && cache_locations[n] != -1) {
      const i64 location = cache_locations[n];
      if (u64(location) >= u64(cache_rows) || target.bytes > cache_stride) return refuse(kBadCacheRow, location);
      cached = cache + location * cache_stride;
    }
    return {target.data + row * target.stride, payload + start, target.bytes, cached};
  }
};
