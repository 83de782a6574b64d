// The jagged matrix products on the CPU, as a grouped GEMM. Operands are converted a tile at a time, and multiplied in
// registers.
#include "jagged/numbers.h"
#include "jagged/tasks.h"

struct Args {
  T* out;
  const T* x;  // [rows, left]
  const T* y;  // [segments, left, right] for `multiply_dense`, or [rows, right].
  Number* partials;
  i64* owners;
  i64 left, right;
  i64 transposed;  // The dense y is stored as [segments, right, left].
  Fault* fault;
  Cut cut;
};

constexpr int kSide = 64;
constexpr int kRows = 4, kVectors = kLanes == 16 ? 4 : 2;  // The sums that stay in registers.
struct Tile {
  alignas(64) Number at[kSide][kSide];
};

static int side(i64 size, i64 start) { return lesser<i64>(kSide, size - start); }

// Fills `rows` rows of the tile, with zeros from `columns` to the end of what `multiply` reads.
static void load_tile(Tile& tile, const T* source, i64 stride, int rows, int columns) {
  const int end = ceil_div(columns, kVectors * kCount) * kVectors * kCount;
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < end; c += kCount) {
      write(&tile.at[r][c], c < columns ? read(source + r * stride + c, lesser(columns - c, kCount)) : Vector{});
    }
  }
}

template <class Stored>
static void store_tile(const Tile& tile, Stored* target, i64 stride, int rows, int columns) {
  for (int r = 0; r < rows; ++r) {
    for_vectors(columns, [&](i64 c, int count) { write(target + r * stride + c, read(&tile.at[r][c]), count); });
  }
}

// c[m, n] (+)= a[m, k] b[k, n], or with a[k, m] if Transposed. Rows past m repeat the last one.
template <bool Transposed>
static void multiply(Tile& c, const Tile& a, const Tile& b, int m, int n, int k, bool accumulate) {
  for (int column = 0; column < n; column += kVectors * kCount) {
    for (int row = 0; row < m; row += kRows) {
      Vector sums[kRows * kVectors];
      const auto cell = [&](int i) { return &c.at[row + i / kVectors][column + i % kVectors * kCount]; };
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i) sums[i] = accumulate ? read(cell(i)) : Vector{};
      for (int j = 0; j < k; ++j) {
#pragma GCC unroll 16
        for (int i = 0; i < kRows * kVectors; ++i) {
          const int r = lesser(row + i / kVectors, m - 1);
          sums[i] += (Transposed ? a.at[j][r] : a.at[r][j]) * read(&b.at[j][column + i % kVectors * kCount]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i) write(cell(i), sums[i]);
    }
  }
}

// The tile of a segment's dense matrix that starts at [inner, column].
static void load_dense(const Args& a, Tile& tile, Tile& spare, i64 segment, i64 inner, i64 column) {
  const T* matrix = a.y + segment * a.left * a.right;
  const int k = side(a.left, inner), n = side(a.right, column);
  if (!a.transposed) return load_tile(tile, matrix + inner * a.right + column, a.right, k, n);
  load_tile(spare, matrix + column * a.left + inner, a.left, n, k);
  if (n < kSide) std::memset(&tile, 0, k * sizeof tile.at[0]);
  for (int r = 0; r < k; ++r) {
    for (int c = 0; c < n; ++c) tile.at[r][c] = spare.at[c][r];
  }
}

// out[rows of s] = x[rows of s] y[s]
CPU_KERNEL(multiply_dense, Args) {
  for_pieces(a.cut, a.fault, threads, a.out, a.right * sizeof(T), [&](const Piece& piece, i64) {
    constexpr int kStack = 4;  // The tiles of rows that share a converted tile of y.
    Tile x, y, sums[kStack];
    for (i64 first = piece.live.begin; first < piece.live.end; first += kStack * kSide) {
      const i64 end = lesser(piece.live.end, first + kStack * kSide);
      for (i64 column = 0; column < a.right; column += kSide) {
        const int n = side(a.right, column);
        for (i64 inner = 0; inner == 0 || inner < a.left; inner += kSide) {
          load_dense(a, y, x, piece.segment, inner, column);
          for (i64 row = first; row < end; row += kSide) {
            const int m = side(end, row), k = side(a.left, inner);
            Tile& tile = sums[(row - first) / kSide];
            load_tile(x, a.x + row * a.left + inner, a.left, m, k);
            multiply<false>(tile, x, y, m, n, k, inner > 0);
            if (inner + kSide >= a.left) store_tile(tile, a.out + row * a.right + column, a.right, m, n);
          }
        }
      }
    }
  });
}

// out[s] = x[rows of s]^T y[rows of s]
CPU_KERNEL(multiply_jagged, Args) {
  const i64 size = a.left * a.right;
  const auto reduce = [&](const Piece& piece, i64 chunk) {
    if (chunk >= 0) a.owners[chunk] = piece.segment;
    if (piece.segment < 0) return;
    Tile x, y, sums;
    for (i64 line = 0; line < a.left; line += kSide) {
      for (i64 column = 0; column < a.right; column += kSide) {
        const int m = side(a.left, line), n = side(a.right, column);
        for (i64 row = piece.live.begin; row == piece.live.begin || row < piece.live.end; row += kSide) {
          const int k = side(piece.live.end, row);
          load_tile(x, a.x + row * a.left + line, a.left, k, m);
          load_tile(y, a.y + row * a.right + column, a.right, k, n);
          multiply<true>(sums, x, y, m, n, k, row > piece.live.begin);
        }
        if (chunk >= 0) {
          store_tile(sums, a.partials + chunk * size + line * a.right + column, a.right, m, n);
        } else {
          store_tile(sums, a.out + piece.segment * size + line * a.right + column, a.right, m, n);
        }
      }
    }
  };
  if (!for_pieces(a.cut, a.fault, threads, nullptr, 0, reduce)) return;
  for_long_segments(a.cut, a.owners, threads, [&](const Piece& piece, Span slots) {
    for_vectors(size, [&](i64 at, int count) {
      Vector total = {};
      for (i64 chunk = slots.begin; chunk < slots.end; ++chunk) total += read(a.partials + chunk * size + at, count);
      write(a.out + piece.segment * size + at, total, count);
    });
  });
}
