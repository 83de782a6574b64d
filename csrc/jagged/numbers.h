// Vectors of any stored type on the CPU. 16-bit floats are computed as floats, and every other type as itself.
#pragma once

#include <type_traits>

#include "common/simd.h"
#include "jagged/element.h"

// Signed integers are computed as unsigned ones, which wrap as torch's do, where overflow would be undefined.
using Wrapping = std::conditional_t<std::is_integral_v<T> && std::is_signed_v<T>, std::make_unsigned<T>,
                                    std::common_type<T>>::type;
using Number = std::conditional_t<kSame<T, Half> || kSame<T, BFloat16>, float, Wrapping>;
constexpr int kCount = sizeof(Floats) / sizeof(Number);
using Vector = Number __attribute__((vector_size(sizeof(Floats))));

INLINE Vector splat(Number x) { return x - Vector{}; }

// Loads `count` elements; the other lanes are 0.
template <class Stored>
INLINE Vector read(const Stored* address, int count = kCount) {
  if constexpr (kSame<Number, float>) {
    return load(address, count);
  } else {
    Vector x = {};
    std::memcpy(&x, address, count * sizeof(Stored));
    return x;
  }
}

template <class Stored>
INLINE void write(Stored* address, Vector x, int count = kCount) {
  if constexpr (kSame<Number, float>) {
    store(address, x, count);
  } else {
    std::memcpy(address, &x, count * sizeof(Stored));
  }
}

// Calls `body(at, count)` over [0, size), a vector at a time.
template <class Body>
INLINE void for_vectors(i64 size, Body body) {
  i64 at = 0;
  for (; at + kCount <= size; at += kCount) body(at, kCount);
  if (at < size) body(at, int(size - at));
}
