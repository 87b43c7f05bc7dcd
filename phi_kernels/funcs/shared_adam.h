// AdamW whose moments are shared out among the ranks: a block's owner turns the mean gradient into
// Adam's direction, and every rank descends along what the owner sent.
#pragma once

#include "phi_kernels/funcs/adam.h"
#include "phi_kernels/funcs/exchange.h"

namespace paddle_ext {

struct MomentsTensor : ReduceTensor {
  float* moment1;  // shaped like the residual
  float* moment2;
};

struct MomentsOptions : ReduceOptions {
  float beta1;
  float beta2;
  float epsilon;
};

// By squaring, which unlike pow() gives the same bits on every machine.
PADDLE_EXT_INLINE double Power(double base, int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) power *= exponent % 2 ? base : 1;
  return power;
}

class OwnerStep {
 public:
  PADDLE_EXT_INLINE OwnerStep(const MomentsOptions& options, int64_t steps_taken)
      : OwnerStep(options, Power(options.beta1, steps_taken + 1),
                  Power(options.beta2, steps_taken + 1)) {}

  // Returns the direction.
  template <typename V>
  PADDLE_EXT_INLINE V Advance(V mean, V& m, V& v) const {
    m = FirstMoment(m, mean, beta1_);
    // The codec's noise would inflate the mean's square, but error feedback cancels it in m.
    const V sample = exact_ ? mean : m * deviation_per_m_;
    v = MovingAverage(v, sample * sample, beta2_);
    v = v < kLargestFloat ? v : kLargestFloat;
    return correction_.Direction(m, v);
  }

 private:
  static constexpr float kLargestFloat = 0x1.fffffep127f;

  PADDLE_EXT_INLINE OwnerStep(const MomentsOptions& options, double beta1_pow, double beta2_pow)
      : beta1_(options.beta1),
        beta2_(options.beta2),
        // Independent gradients of deviation 1 leave m with a deviation of 1 / this.
        deviation_per_m_(
            Sqrt((1 + options.beta1) / (1 - options.beta1) / (1 - beta1_pow * beta1_pow))),
        correction_(1 - beta1_pow, 1 - beta2_pow, options.epsilon),
        exact_(options.packets.codec == Codec::kDense) {
    // With no epsilon, padding would be 0 / 0. This is the root of the smallest v that is normal.
    if (correction_.epsilon < 0x1p-63f) correction_.epsilon = 0x1p-63f;
  }

  float beta1_, beta2_, deviation_per_m_;
  AdamCorrection<float> correction_;
  bool exact_;
};

struct DescentTensor {
  Span span;
  Weights weights;
};

template <typename T>
struct DescentOptions : ApplyOptions<T> {
  T weight_decay;
};

}  // namespace paddle_ext
