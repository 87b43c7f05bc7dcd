// Adam on a decoded gradient u. The codec's noise makes u several times too large, and error
// feedback cancels that in m but not in v. So v gets rho * u^2, where rho is the tensor's true
// squared norm over that of u.
#pragma once

#include "phi_kernels/funcs/adam.h"
#include "phi_kernels/funcs/exchange.h"

namespace paddle_ext {

inline constexpr float kSmallestRho = 0.05f;

// One number each, of one tensor. Any may be null.
struct Corrections {
  const float* clip_factor;
  const float* true_norm;
  const float* decoded_norm;

  PADDLE_EXT_INLINE float ClipFactor() const { return clip_factor ? *clip_factor : 1; }

  PADDLE_EXT_INLINE float RootOfRho() const {
    if (!true_norm || !(*true_norm < *decoded_norm)) return 1;
    return Clamped(*true_norm / *decoded_norm, Sqrt(kSmallestRho), 1.0f);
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
        root_of_rho_(corrections.RootOfRho()),
        bias_(1 - beta1_pow, 1 - beta2_pow, numbers.epsilon) {
    // With no epsilon, padding would be 0 / 0. This is the root of the smallest v that is normal.
    if (bias_.epsilon < 0x1p-63f) bias_.epsilon = 0x1p-63f;
  }

  // Returns the direction.
  template <typename V>
  PADDLE_EXT_INLINE V Advance(V grad, V& m, V& v) const {
    grad *= clip_factor_;
    m = FirstMoment(m, grad, numbers_.beta1);
    return DirectionWith(grad * root_of_rho_, m, v);
  }

  // v gets the square of `sample`.
  template <typename V>
  PADDLE_EXT_INLINE V DirectionWith(V sample, V m, V& v) const {
    constexpr T kLargestFloat = 0x1.fffffep127f;
    v = MovingAverage(v, sample * sample, numbers_.beta2);
    v = v < kLargestFloat ? v : kLargestFloat;
    return bias_.Direction(m, v);
  }

 private:
  AdamNumbers<T> numbers_;
  T clip_factor_, root_of_rho_;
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
  bool v_from_m;  // the rule of format 1
};

// By squaring, which unlike pow() gives the same bits on every machine.
PADDLE_EXT_INLINE double Power(double base, int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) power *= exponent % 2 ? base : 1;
  return power;
}

class OwnerStep {
 public:
  PADDLE_EXT_INLINE OwnerStep(const MomentsTensor& t, const MomentsOptions& options)
      : OwnerStep(t, options, Power(options.numbers.beta1, *t.span.step + 1)) {}

  // Returns the direction.
  template <typename V>
  PADDLE_EXT_INLINE V Advance(V mean, V& m, V& v) const {
    if (!v_from_m_) return adam_.Advance(mean, m, v);
    m = FirstMoment(m, mean, beta1_);
    return adam_.DirectionWith(m * deviation_per_m_, m, v);
  }

 private:
  PADDLE_EXT_INLINE OwnerStep(const MomentsTensor& t, const MomentsOptions& options,
                              double beta1_pow)
      : adam_(options.numbers, t.corrections, beta1_pow,
              Power(options.numbers.beta2, *t.span.step + 1)),
        beta1_(options.numbers.beta1),
        // Independent gradients of deviation 1 leave m with a deviation of 1 / this.
        deviation_per_m_(Sqrt((1 + beta1_) / (1 - beta1_) / (1 - beta1_pow * beta1_pow))),
        v_from_m_(options.v_from_m) {}

  CorrectedAdam<float> adam_;
  float beta1_, deviation_per_m_;
  bool v_from_m_;
};

struct DescentTensor {
  Span span;
  Weights weights;
};

template <typename T>
struct DescentOptions : ApplyOptions<T> {
  T weight_decay;
};

// Another optimizer will update: x *= factor, and then moment2 -= excess * x^2.

struct RescaleTensor {
  Array x;
  Array moment2;  // may be null
  const float* factor;
  const float* excess;
  int64_t numel;
  int64_t columns;  // with these, each row has its own excess; otherwise 0
};

struct RescaleOptions {
  const bool* skip_update;
};

// Near the denormals, rounding could leave v below zero after the optimizer has added its square.
template <typename V, typename T>
PADDLE_EXT_INLINE V WithoutExcess(V v, V x, T excess) {
  const V taken = excess * x * x;
  return taken > static_cast<T>(0x1p-120) ? v - taken : v;
}

}  // namespace paddle_ext
