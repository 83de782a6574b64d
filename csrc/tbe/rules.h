// The optimizers, for the CPU and CUDA kernels alike. T is float, or a vector of floats on the CPU.
//
// A kernel sums a row's gradient g and then calls a rule:
//   measure(step, g, w, states, measures)  for each element, if the rule needs sums over the row; it adds to them
//   combine(x, y)                          to join the measures of two parts of a row, in any order; 0 must be neutral
//   begin(step, measures, dim, state)      once, to advance the row's own state; it returns what `apply` needs
//   apply(step, row, g, w, states)         for each element, to change the weight and the states kept per element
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
  double lr, eps, beta1, beta2, l2_decay, decoupled_decay, trust, max_norm;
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
  float trust, max_norm;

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
    step.trust = s->trust, step.max_norm = s->max_norm;
    return step;
  }
};

struct Rule {
  static constexpr int kStates = 0;  // Per element.
  static constexpr int kMeasures = 0;
  static constexpr bool kMeasuresStates = false;  // Without it, `measure` must not read the states.
  static constexpr bool kRowState = false;
  static constexpr bool kUpdates = true;
  struct Row {};

  // It may get elements past the row's end, where all inputs are 0, and must then add nothing.
  template <class T>
  static INLINE void measure(const Step&, T g, T, const T*, T* squares) { *squares += g * g; }
  template <class T>
  static INLINE T combine(T x, T y) { return x + y; }
  static INLINE Row begin(const Step&, const float*, int, float&) { return {}; }
};

struct SGD : Rule {
  template <class T>
  static INLINE void apply(const Step& s, Row, T g, T& w, T*) {
    w -= s.lr * (g + s.l2_decay * w);
  }
};

// beta1 is its momentum.
struct MomentumSGD : Rule {
  static constexpr int kStates = 1;

  template <class T>
  static INLINE void apply(const Step& s, Row, T g, T& w, T* velocity) {
    *velocity = s.beta1 * *velocity + (g + s.l2_decay * w);
    w -= s.lr * *velocity;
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
  static constexpr int kMeasures = 1;
  static constexpr bool kRowState = true;
  struct Row {
    float rate, keep;
  };

  template <class T>
  static INLINE void measure(const Step& s, T g, T w, const T*, T* squares) {
    g += s.l2_decay * w;
    *squares += g * g;
  }
  static INLINE Row begin(const Step& s, const float* squares, int dim, float& sum) {
    sum += divide(*squares, float(dim));
    const float rate = divide(s.lr, square_root(sum) + s.eps);
    return {rate, 1.0f - rate * s.l2_decay - s.lr * s.decoupled_decay};
  }
  template <class T>
  static INLINE void apply(const Step&, Row row, T g, T& w, T*) {
    w = row.keep * w - row.rate * g;
  }
};

// Three sums over a row that give the norm of a * x + b * y, for an a and b that are known only later.
template <class T>
INLINE void measure_pair(T x, T y, T* sums) {
  sums[0] += x * x, sums[1] += x * y, sums[2] += y * y;
}

INLINE float norm_of_pair(float a, float b, const float* sums) {
  return square_root(greater(a * a * sums[0] + 2 * a * b * sums[1] + b * b * sums[2], 0.0f));
}

struct RowwiseAdagradMaxNorm : RowwiseAdagrad {
  static constexpr int kMeasures = 4;

  template <class T>
  static INLINE void measure(const Step& s, T g, T w, const T* states, T* sums) {
    RowwiseAdagrad::measure(s, g, w, states, sums);
    measure_pair(w, g, sums + 1);
  }
  static INLINE Row begin(const Step& s, const float* sums, int dim, float& sum) {
    const Row row = RowwiseAdagrad::begin(s, sums, dim, sum);
    const float norm = norm_of_pair(row.keep, -row.rate, sums + 1);
    const float shrink = norm > s.max_norm ? divide(s.max_norm, norm) : 1.0f;
    return {row.rate * shrink, row.keep * shrink};
  }
};

struct Adam : Rule {
  static constexpr int kStates = 2;

  // Advances the moments.
  template <class T>
  static INLINE T direction(const Step& s, T g, T w, T* moments) {
    moments[0] = s.beta1 * moments[0] + s.rest1 * g;
    moments[1] = s.beta2 * moments[1] + s.rest2 * g * g;
    return divide(moments[0] * s.unbias1, square_root(moments[1] * s.unbias2) + s.eps) + s.decoupled_decay * w;
  }
  template <class T>
  static INLINE void apply(const Step& s, Row, T g, T& w, T* moments) {
    w -= s.lr * direction(s, g, w, moments);
  }
};

struct PartialRowwiseAdam : Rule {
  static constexpr int kStates = 1;
  static constexpr int kMeasures = 1;
  static constexpr bool kRowState = true;
  struct Row {
    float rate, decay, lr;
  };

  static INLINE Row begin(const Step& s, const float* squares, int dim, float& moment) {
    moment = s.beta2 * moment + s.rest2 * divide(*squares, float(dim));
    return {divide(s.unbias1, square_root(moment * s.unbias2) + s.eps), s.decoupled_decay, s.lr};
  }
  template <class T>
  static INLINE void apply(const Step& s, Row row, T g, T& w, T* moment) {
    *moment = s.beta1 * *moment + s.rest1 * g;
    w -= row.lr * (row.rate * *moment + row.decay * w);
  }
};

// It is 1 where either norm is 0, so that a row of zeros can start to move.
INLINE float trust_ratio(float weight_norm, float update_norm) {
  return weight_norm > 0 && update_norm > 0 ? divide(weight_norm, update_norm) : 1.0f;
}

struct LAMB : Adam {
  static constexpr int kMeasures = 2;
  static constexpr bool kMeasuresStates = true;
  struct Row {
    float lr;
  };

  template <class T>
  static INLINE void measure(const Step& s, T g, T w, const T* moments, T* squares) {
    T next[2] = {moments[0], moments[1]};
    const T u = direction(s, g, w, next);
    squares[0] += w * w, squares[1] += u == u ? u * u : T{};  // With an eps of 0, u is 0 / 0 past the row's end.
  }
  static INLINE Row begin(const Step& s, const float* squares, int, float&) {
    return {s.lr * trust_ratio(square_root(squares[0]), square_root(squares[1]))};
  }
  template <class T>
  static INLINE void apply(const Step& s, Row row, T g, T& w, T* moments) {
    w -= row.lr * direction(s, g, w, moments);
  }
};

struct PartialRowwiseLAMB : PartialRowwiseAdam {
  static constexpr int kMeasures = 4;
  static constexpr bool kMeasuresStates = true;

  template <class T>
  static INLINE void measure(const Step& s, T g, T w, const T* moment, T* sums) {
    sums[0] += g * g;
    measure_pair(w, s.beta1 * *moment + s.rest1 * g, sums + 1);
  }
  static INLINE Row begin(const Step& s, const float* sums, int dim, float& moment) {
    const float rate = PartialRowwiseAdam::begin(s, sums, dim, moment).rate;
    // In a row of one element, such as a bias has, the two terms often cancel and leave their norm no digits.
    // But there the step is just lr * |w|, in the direction of their sum.
    if (const float along = s.decoupled_decay * sums[1] + rate * sums[2]; dim == 1 && (along > 0 || along < 0)) {
      return {0.0f, along > 0 ? 1.0f : -1.0f, s.lr};
    }
    const float norm = norm_of_pair(s.decoupled_decay, rate, sums + 1);
    return {rate, s.decoupled_decay, s.lr * trust_ratio(square_root(sums[1]), norm)};
  }
};

// beta1 is its momentum.
struct LARS : Rule {
  static constexpr int kStates = 1;
  static constexpr int kMeasures = 2;
  struct Row {
    float rate;
  };

  template <class T>
  static INLINE void measure(const Step&, T g, T w, const T*, T* squares) {
    squares[0] += w * w, squares[1] += g * g;
  }
  static INLINE Row begin(const Step& s, const float* squares, int, float&) {
    const float norm = square_root(squares[0]);
    return {s.lr * s.trust * trust_ratio(norm, square_root(squares[1]) + s.l2_decay * norm)};
  }
  template <class T>
  static INLINE void apply(const Step& s, Row row, T g, T& w, T* velocity) {
    *velocity = s.beta1 * *velocity + row.rate * (g + s.l2_decay * w);
    w -= *velocity;
  }
};

// Norms change nothing. Their "row state" is an output with a place per entry: one of a row's gets its measure.
struct Norm2 : Rule {
  static constexpr int kMeasures = 1;
  static constexpr bool kRowState = true;
  static constexpr bool kUpdates = false;

  static INLINE Row begin(const Step&, const float* measured, int, float& output) {
    output = *measured;
    return {};
  }
  template <class T>
  static INLINE void apply(const Step&, Row, T, T&, T*) {}
};

struct Norm1 : Norm2 {
  template <class T>
  static INLINE void measure(const Step&, T g, T, const T*, T* sum) { *sum += g < 0 ? -g : g; }
};

struct NormMax : Norm2 {
  template <class T>
  static INLINE T combine(T x, T y) { return (x > y) | (x != x) ? x : y; }
  template <class T>
  static INLINE void measure(const Step&, T g, T, const T*, T* largest) {
    *largest = combine(*largest, g < 0 ? -g : g);
  }
};
