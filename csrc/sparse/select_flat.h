// Gathers rows from matrices that lie flat in one array, and checks their indices. It copies packs of PACK bytes.
//
// The output has the matrices' results one after another, or else side by side: "by sample". Then it is written in
// bands of rows, so that neighbouring matrices fill a cache line while it is still cached. A task is a piece of what
// one matrix gives to one band.
#pragma once

#include "common/fault.h"
#include "sparse/pieces.h"

// Places and widths count units, whose size divides every width. Exported programs hold tables of these.
struct FlatMatrix {
  i64 count, rows, width;  // The first is of its indices.
  i64 first_index, first_input;
  i64 first_output;  // By sample, that is a column.
};

// What one matrix gives to one band. Sizes count packs.
struct Part {
  FlatMatrix matrix;
  i64 first, count;  // Of the indices.
  const u8* source;
  u8* out;
  i64 width, pitch;  // The second is from one row of `out` to the next.
  i64 begin;         // Of the task's piece, as if the rows of `out` lay packed.

  INLINE i64 pick(i64 index) const { return u64(index) < u64(matrix.rows) ? index : 0; }
};

struct FlatArgs {
  u8* out;
  i64* starts;  // Gets the first unit of each index's row. A bad index stands for 0.
  const u8* inputs;
  const INDEX* indices;
  const FlatMatrix* matrices;
  i64 count;        // Of the matrices.
  i64 unit;         // In packs.
  i64 pitch, band;  // The units in a row of the output, and the rows in a band. Both are 0 unless it is by sample.
  i64 band_tasks, tasks;
  Fault* fault;
  i64 code;

  template <class Team>
  INLINE Part part(u32 task, u64 tile) const {
    const i64 scale = greater(band, 1ll) * unit, skipped = task / u32(band_tasks) * band;
    const auto before = [&](i64 n) { return matrices[n].first_output * scale; };
    const Piece piece = piece_of<Team>(task % u32(band_tasks), count, tile, before);
    const FlatMatrix m = matrices[piece.run];
    return {m,
            m.first_index + skipped,
            band ? lesser(band, m.count - skipped) : m.count,
            inputs + m.first_input * unit * PACK,
            out + (m.first_output + skipped * pitch) * unit * PACK,
            m.width * unit,
            (band ? pitch : m.width) * unit,
            piece.begin};
  }

  // Reports the part's index `row` if it is bad, keeps its start, and returns the row to copy.
  INLINE i64 check(const Part& part, i64 row) const {
    const i64 index = indices[part.first + row], pick = part.pick(index);
    if (pick != index) report(fault, code, part.first + row, index);
    starts[part.first + row] = part.matrix.first_input + pick * part.matrix.width;
    return pick;
  }

  // A matrix with no columns has nothing to copy, so its first task checks all of its indices.
  template <class Team>
  INLINE void check_only(const Part& part) const {
    for (i64 row = Team::member(); part.begin == 0 && row < part.count; row += Team::kSize) check(part, row);
  }
};
