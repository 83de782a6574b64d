// The optimizers, for the CPU and CUDA update kernels alike. T is float, or a vector of floats on the CPU.
//
// A kernel sums a row's gradient g and then calls a rule:
//   measure(step, g, w)              for each element, if the rule keeps a state per row; `combine` joins the results
//   begin(step, measured, dim, state)  once, to advance that state; it returns what `apply` needs for this row
//   apply(step, row, g, w, states)   for each element, to change the weight and the states that it keeps per element
// opspack/tbe/rules.py has the same formulas in PyTorch.
#pragma once

#include "common/base.h"

#ifdef __CUDACC__
// The approximate instructions are within 2 ulp, and spare each element a dozen instructions and a branch.
INLINE float square_root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#else
INLINE float square_root(float x) { return __builtin_sqrtf(x); }
template <class T>
INLINE T divide(T x, T y) {
  return x / y;
}
#endif

// Hyperparameters as the optimizer keeps them on the device.
struct Settings {
  double lr, eps, beta1, beta2, l2_decay, decoupled_decay;
};

struct Counters {
  i64 step, seed;
};

INLINE double power(double base, i64 exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2) result *= base;
  }
  return result;
}

// The constants of one step.
struct alignas(16) Step {
  float lr, eps, l2_decay, decoupled_decay;
  float factor;  // Multiplies every gradient: loss scaling and clipping.
  u32 seed;      // For stochastic rounding.
  float beta1, beta2, rest1, rest2, unbias1, unbias2;

  // Counts a step, and works out its constants. Null settings, which a norm has, count none.
  static INLINE Step next(const Settings* s, Counters* counters, const float* factor) {
    Step step = {};
    step.factor = factor ? *factor : 1.0f;
    if (s == nullptr) return step;
    const i64 t = ++counters->step;
    step.lr = s->lr, step.eps = s->eps, step.l2_decay = s->l2_decay, step.decoupled_decay = s->decoupled_decay;
    step.seed = scramble(scramble(u32(counters->seed) + u32(t)) ^ u32(counters->seed >> 32));
    step.beta1 = s->beta1, step.rest1 = 1 - s->beta1, step.unbias1 = 1 / (1 - power(s->beta1, t));
    step.beta2 = s->beta2, step.rest2 = 1 - s->beta2, step.unbias2 = 1 / (1 - power(s->beta2, t));
    return step;
  }
};

struct Rule {
  static constexpr int kStates = 0;  // Per element.
  static constexpr bool kRowState = false;
  static constexpr bool kUpdates = true;
  struct Row {};

  template <class T>
  static INLINE T measure(const Step&, T g, T) { return g * g; }
  template <class T>
  static INLINE T combine(T x, T y) { return x + y; }
  static INLINE Row begin(const Step&, float, int, float&) { return {}; }
};

struct SGD : Rule {
  template <class T>
  static INLINE void apply(const Step& s, Row, T g, T& w, T*) {
    w -= s.lr * (g + s.l2_decay * w);
  }
};

struct Adagrad : Rule {
  static constexpr int kStates = 1;

  template <class T>
  static INLINE void apply(const Step& s, Row, T g, T& w, T* sum) {
    g += s.l2_decay * w;
    *sum += g * g;
    w -= s.lr * divide(g, square_root(*sum) + s.eps);
  }
};

struct RowwiseAdagrad : Rule {
  static constexpr bool kRowState = true;
  struct Row {
    float rate, keep;
  };

  template <class T>
  static INLINE T measure(const Step& s, T g, T w) {
    g += s.l2_decay * w;
    return g * g;
  }
  static INLINE Row begin(const Step& s, float squares, int dim, float& sum) {
    sum += divide(squares, float(dim));
    const float rate = divide(s.lr, square_root(sum) + s.eps);
    return {rate, 1.0f - rate * s.l2_decay - s.lr * s.decoupled_decay};
  }
  template <class T>
  static INLINE void apply(const Step&, Row row, T g, T& w, T*) {
    w = row.keep * w - row.rate * g;
  }
};

struct Adam : Rule {
  static constexpr int kStates = 2;

  template <class T>
  static INLINE void apply(const Step& s, Row, T g, T& w, T* moments) {
    moments[0] = s.beta1 * moments[0] + s.rest1 * g;
    moments[1] = s.beta2 * moments[1] + s.rest2 * g * g;
    w -= s.lr * (divide(moments[0] * s.unbias1, square_root(moments[1] * s.unbias2) + s.eps) + s.decoupled_decay * w);
  }
};

struct PartialRowwiseAdam : Rule {
  static constexpr int kStates = 1;
  static constexpr bool kRowState = true;
  struct Row {
    float rate;
  };

  static INLINE Row begin(const Step& s, float squares, int dim, float& moment) {
    moment = s.beta2 * moment + s.rest2 * divide(squares, float(dim));
    return {divide(s.unbias1, square_root(moment * s.unbias2) + s.eps)};
  }
  template <class T>
  static INLINE void apply(const Step& s, Row row, T g, T& w, T* moment) {
    *moment = s.beta1 * *moment + s.rest1 * g;
    w -= s.lr * (row.rate * *moment + s.decoupled_decay * w);
  }
};

// Norms change nothing. Their "row state" is an output with a place per entry: one of a row's gets its measure.
struct Norm2 : Rule {
  static constexpr bool kRowState = true;
  static constexpr bool kUpdates = false;

  static INLINE Row begin(const Step&, float measured, int, float& output) {
    output = measured;
    return {};
  }
  template <class T>
  static INLINE void apply(const Step&, Row, T, T&, T*) {}
};

struct Norm1 : Norm2 {
  template <class T>
  static INLINE T measure(const Step&, T g, T) { return g < 0 ? -g : g; }
};

struct NormMax : Norm1 {
  template <class T>
  static INLINE T combine(T x, T y) { return (x > y) | (x != x) ? x : y; }
};
