// What the kernels in segments.* do to one column of a segment. V is a number on CUDA and a vector of them on the CPU.
// The file that includes this defines Number, `splat`, `larger`, `reciprocal` and `exponential` first.
//
//   state[kState]        a summary of some rows, which `add` extends by U rows and `merge` by another summary
//   close(length, mean)  is called once the summary covers the segment
//   value(x, y)          then gives each row's result if kWritesRows, or else the segment's
//
// x is a row of `values`. y is a row of `grads` if kReadsGrads, or else the row's weight, which is 1 without weights.
// Rows past the end of a piece have x = blank() and y = 0.
#pragma once

#include "jagged/split_segments.h"

#ifdef __CUDACC__
#define INFINITE __int_as_float(0x7f800000)
#else
#define INFINITE __builtin_inff()
#endif

template <class V>
struct Additive {
  static constexpr int kState = 1;
  static constexpr bool kReadsValues = true, kReadsGrads = false, kReadsSegment = false, kWritesRows = true;
  V state[1] = {};
  V grad, result;  // If kReadsSegment: the segment's gradient and, where there is one, its forward result.

  static INLINE Number blank() { return 0; }
  INLINE void merge(const V* other) { state[0] += other[0]; }
  INLINE void close(i64, bool) {}
};

template <class V>
struct Sum : Additive<V> {
  static constexpr bool kWritesRows = false;

  template <int U>
  INLINE void add(const V (&x)[U], const V (&y)[U]) {
#pragma unroll
    for (int u = 0; u < U; ++u) this->state[0] += WEIGHTED ? x[u] * y[u] : x[u];
  }
  INLINE void close(i64 length, bool mean) {
    if (mean && length) this->state[0] /= Number(length);
  }
  INLINE V value(V, V) const { return this->state[0]; }
};

// The transpose of Sum.
template <class V>
struct Spread : Additive<V> {
  static constexpr int kState = 0;
  static constexpr bool kReadsValues = false, kReadsSegment = true;

  template <int U>
  INLINE void add(const V (&)[U], const V (&)[U]) {}
  INLINE void close(i64 length, bool mean) {
    if (mean && length) this->grad /= Number(length);
  }
  INLINE V value(V, V y) const { return WEIGHTED ? this->grad * y : this->grad; }
};

template <class V>
struct Max : Additive<V> {
  static constexpr bool kWritesRows = false;

  INLINE Max() { this->state[0] = splat(blank()); }
  static INLINE Number blank() { return -INFINITE; }
  template <int U>
  INLINE void add(const V (&x)[U], const V (&)[U]) {
#pragma unroll
    for (int u = 0; u < U; ++u) merge(x + u);
  }
  INLINE void merge(const V* other) {
    V& top = this->state[0];
    top = (other[0] > top) | (other[0] != other[0]) ? other[0] : top;  // NaN wins, as in torch.
  }
  INLINE void close(i64 length, bool) {
    if (length == 0) this->state[0] = V{};
  }
  INLINE V value(V, V) const { return this->state[0]; }
};

// Ties share the gradient, as in torch.amax.
template <class V>
struct MaxGrad : Additive<V> {
  static constexpr bool kReadsSegment = true;

  static INLINE Number blank() { return INFINITE - INFINITE; }
  template <int U>
  INLINE void add(const V (&x)[U], const V (&)[U]) {
#pragma unroll
    for (int u = 0; u < U; ++u) this->state[0] += x[u] == this->result ? splat(1) : V{};
  }
  INLINE void close(i64, bool) { this->grad *= reciprocal(this->state[0]); }
  INLINE V value(V x, V) const { return this->grad * (x == this->result ? splat(1) : V{}); }
};

// The state is the maximum, and the sum of exponentials relative to it. The maximum starts finite, so that a piece of
// -inf adds nothing and is not NaN.
template <class V>
struct Softmax {
  static constexpr int kState = 2;
  static constexpr bool kReadsValues = true, kReadsGrads = false, kReadsSegment = false, kWritesRows = true;
  V state[2] = {splat(sizeof(Number) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023), {}};
  V grad, result;

  static INLINE Number blank() { return -INFINITE; }
  template <int U>
  INLINE void add(const V (&x)[U], const V (&)[U]) {
    V top = state[0];
#pragma unroll
    for (int u = 0; u < U; ++u) top = larger(top, x[u]);
    state[1] *= exponential(state[0] - top);
    state[0] = top;
#pragma unroll
    for (int u = 0; u < U; ++u) state[1] += exponential(x[u] - top);
  }
  INLINE void merge(const V* other) {
    const V top = larger(state[0], other[0]);
    state[1] = state[1] * exponential(state[0] - top) + other[1] * exponential(other[0] - top);
    state[0] = top;
  }
  INLINE void close(i64, bool) { state[1] = reciprocal(state[1]); }
  INLINE V value(V x, V) const { return exponential(x - state[0]) * state[1]; }
};

// x is the softmax.
template <class V>
struct SoftmaxGrad : Additive<V> {
  static constexpr bool kReadsGrads = true;

  template <int U>
  INLINE void add(const V (&x)[U], const V (&y)[U]) {
#pragma unroll
    for (int u = 0; u < U; ++u) this->state[0] += x[u] * y[u];
  }
  INLINE V value(V x, V y) const { return x * (y - this->state[0]); }
};

// Memory that starts at a multiple of 16 bytes.
struct Region {
  u8* start;
  i64 bytes;
};

struct Args {
  T* out;
  const T* values;           // [rows, heads * width]
  const T* per_row;          // `grads`, like values; or the weights, [segments, heads, max_length].
  const T* segment_grads;    // [segments, heads * width]
  const T* segment_results;  // Likewise, or null.
  Number* partials;          // [chunks, kState, heads * width]
  i64* owners;               // [chunks]: the segment whose partial result a chunk holds, or -1.
  i64 heads;
  i64 width;  // Of a head, in packs of N elements.
  i64 mean;
  Fault* fault;
  Cut cut;
  // On CUDA only:
  i64 group_shift;  // 2^group_shift lanes read a row, or a slice of a wider one.
  i64 team_shift;   // 2^team_shift lanes work on a segment.
  i64 slices;
  Region results[2];  // The output and the partial results, for `zero_results`.
  i64 stride;         // For `merge_pieces`.
};
