// Arithmetic on packs of any stored type. 16-bit floats are computed as floats, and every other type as itself.
#pragma once

#include "common/pack.cuh"
#include "jagged/element.h"

template <class Stored>
struct Computed { using Type = Stored; };
template <>
struct Computed<Half> { using Type = float; };
template <>
struct Computed<BFloat16> { using Type = float; };

using Number = Computed<T>::Type;
using Row = Pack<T, N>;  // One thread's part of a row.

template <class Stored, int Count>
INLINE Number item(const Pack<Stored, Count>& pack, int i) {
  if constexpr (kSame<Stored, Number>) {
    return pack.items[i];
  } else {
    return pack.get(i);
  }
}

// The pack whose item i is `value(i)`, rounded.
template <class Stored = T, int Count = N, class Value>
INLINE Pack<Stored, Count> make_pack(Value value) {
  Number values[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = value(i);
  if constexpr (kSame<Stored, Number>) {
    Pack<Stored, Count> pack;
#pragma unroll
    for (int i = 0; i < Count; ++i) pack.items[i] = values[i];
    return pack;
  } else {
    return Pack<Stored, Count>::of(values);
  }
}

INLINE Row read(const T* base, i64 pack) { return Row::load<Access::kReadOnly>(base + pack * N); }
