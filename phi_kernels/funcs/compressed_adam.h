// Adam on a decoded gradient u. The codec's noise makes u several times too large, and error
// feedback cancels that in m but not in v. So v gets rho * u^2, where rho is the tensor's true
// squared norm over that of u.
#pragma once

#include "phi_kernels/funcs/adam.h"
#include "phi_kernels/funcs/vocabulary.h"

namespace paddle_ext {

// Of one tensor. Any may be null.
struct Corrections {
  const float* clip_factor;
  const float* true_norm;
  const float* decoded_norm;
  const float* token_roots;  // of rho, which then replace the tensor's
  // So many of a tensor's first steps have no rho. They would be long, and mostly noise.
  int64_t uncorrected_steps;

  PADDLE_EXT_INLINE float ClipFactor() const { return clip_factor ? *clip_factor : 1; }

  PADDLE_EXT_INLINE float TensorRoot(const Span& span) const {
    return true_norm && *span.step >= uncorrected_steps ? RootOfRho(*true_norm, *decoded_norm) : 1;
  }

  PADDLE_EXT_INLINE const float* TokenRoots(const Span& span) const {
    return *span.step >= uncorrected_steps ? token_roots : nullptr;
  }
};

template <typename T>
struct AdamNumbers {
  T beta1;
  T beta2;
  T epsilon;
};

template <typename T>
class CorrectedAdam {
 public:
  PADDLE_EXT_INLINE CorrectedAdam(const AdamNumbers<T>& numbers, const Corrections& corrections,
                                  double beta1_pow, double beta2_pow)
      : numbers_(numbers),
        clip_factor_(corrections.ClipFactor()),
        bias_(1 - beta1_pow, 1 - beta2_pow, numbers.epsilon) {
    // With no epsilon, padding would be 0 / 0. This is the root of the smallest v that is normal.
    if (bias_.epsilon < 0x1p-63f) bias_.epsilon = 0x1p-63f;
  }

  // Returns the direction.
  template <typename V>
  PADDLE_EXT_INLINE V Advance(V grad, V root_of_rho, V& m, V& v) const {
    constexpr T kLargestFloat = 0x1.fffffep127f;
    grad *= clip_factor_;
    m = FirstMoment(m, grad, numbers_.beta1);
    const V sample = grad * root_of_rho;
    v = MovingAverage(v, sample * sample, numbers_.beta2);
    v = v < kLargestFloat ? v : kLargestFloat;
    return bias_.Direction(m, v);
  }

 private:
  AdamNumbers<T> numbers_;
  T clip_factor_;
  AdamCorrection<T> bias_;
};

// Every rank holds all of the moments.

template <typename T>
struct AdamwTensor {
  Span span;
  Weights weights;
  Corrections corrections;
  T* moment1;
  T* moment2;
  T* beta1_pow;
  T* beta2_pow;
};

template <typename T>
struct AdamwOptions : ApplyOptions<T> {
  AdamNumbers<T> numbers;
  T weight_decay;

  PADDLE_EXT_INLINE CorrectedAdam<T> StepOf(const AdamwTensor<T>& t) const {
    return {numbers, t.corrections, *t.beta1_pow, *t.beta2_pow};
  }
};

template <typename T>
PADDLE_EXT_INLINE void EndAdamw(const AdamwTensor<T>& t, const AdamwOptions<T>& options) {
  *t.beta1_pow *= options.numbers.beta1;
  *t.beta2_pow *= options.numbers.beta2;
}

// The moments are sharded: a block's owner turns the mean gradient into Adam's direction, and every
// rank descends along what the owner sent.

struct MomentsTensor : ReduceTensor {
  Corrections corrections;
  float* moment1;  // shaped like the residual
  float* moment2;
};

struct MomentsOptions : ReduceOptions {
  AdamNumbers<float> numbers;
};

// By squaring, which unlike pow() gives the same bits on every machine.
PADDLE_EXT_INLINE double Power(double base, int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) power *= exponent % 2 ? base : 1;
  return power;
}

PADDLE_EXT_INLINE CorrectedAdam<float> OwnerStep(const MomentsTensor& t,
                                                 const MomentsOptions& options) {
  const int64_t steps = *t.span.step + 1;
  return {options.numbers, t.corrections, Power(options.numbers.beta1, steps),
          Power(options.numbers.beta2, steps)};
}

struct DescentTensor {
  Span span;
  Weights weights;
};

template <typename T>
struct DescentOptions : ApplyOptions<T> {
  T weight_decay;
};

// Another optimizer will update: x *= factor, and then moment2 loses the noise that it will get.

struct RescaleTensor {
  Array x;
  Array moment2;  // may be null
  Array param;    // null without L2 decay
  const float* factor;
  const float* root;  // of rho, not yet clamped
  int64_t numel;
  int64_t columns;  // with these, each token has its own root; otherwise 0

  PADDLE_EXT_INLINE bool Corrects() const { return moment2.data && (columns || *root < 1); }
};

struct RescaleOptions {
  const bool* skip_update;
  double gain;
  double weight_decay;
};

// `decay` is the regularizer's term, which has no noise.
template <typename V, typename T>
PADDLE_EXT_INLINE V WithoutNoise(V v, V x, V decay, V root, T gain) {
  const V seen = x + decay, wanted = Clamped<V, T>(root, Sqrt(kSmallestRho), 1) * x + decay;
  const V square = seen * seen, least = square * T{kSmallestRho};
  const V taken = gain * (square - (wanted * wanted > least ? wanted * wanted : least));
  // Near the denormals, rounding could leave v below zero after the optimizer has added its square.
  return (taken > T{0x1p-120}) | (taken < 0) ? v - taken : v;
}

}  // namespace paddle_ext
