// Adam (Kingma and Ba, 2015), and AdamW's decoupled decay (Loshchilov and Hutter, 2019).
#pragma once

#include "phi_kernels/funcs/types.h"

namespace paddle_ext {

template <typename V, typename T>
PADDLE_EXT_INLINE V MovingAverage(V average, V value, T beta) {
  return beta * average + (1 - beta) * value;
}

// The m of a rare embedding row would decay into denormals, which are slow, and stay there.
template <typename V, typename T>
PADDLE_EXT_INLINE V FirstMoment(V m, V grad, T beta1) {
  constexpr T kTiny = sizeof(T) == 4 ? 0x1p-120 : 0x1p-1000;
  m = MovingAverage(m, grad, beta1);
  return (m > -kTiny) & (m < kTiny) ? 0 : m;
}

// The bias corrections of one step, folded so that an element needs one root and one division.
template <typename T>
struct AdamCorrection {
  T gain;
  T epsilon;

  // A bias is 1 - beta^t.
  PADDLE_EXT_INLINE AdamCorrection(T bias1, T bias2, T plain_epsilon)
      : gain(Sqrt(bias2) / bias1), epsilon(plain_epsilon * Sqrt(bias2)) {}

  template <typename V>
  PADDLE_EXT_INLINE V Direction(V m, V v) const {
    return gain * m / (Sqrt(v) + epsilon);
  }
};

template <typename V, typename T>
PADDLE_EXT_INLINE V DecayAndDescend(V weight, V direction, T rate, T weight_decay) {
  return weight - rate * Decayed(direction, weight, weight_decay);
}

template <typename T>
struct AdamTensor {
  Weights weights;
  Array grad;
  Array moment1;
  Array moment2;
  Array moment2_max;  // null without AMSGrad
  T* beta1_pow;
  T* beta2_pow;
  int64_t numel;
};

template <typename T>
struct AdamOptions {
  const T* learning_rate;
  const bool* skip_update;
  T beta1;
  T beta2;
  T epsilon;
  T lr_scale;
  T gradient_decay;  // Adam's
  T weight_decay;    // AdamW's
};

template <typename T>
class AdamStep {
 public:
  PADDLE_EXT_INLINE AdamStep(const AdamTensor<T>& t, const AdamOptions<T>& options)
      : options_(options),
        rate_(*options.learning_rate * options.lr_scale),
        correction_(1 - *t.beta1_pow, 1 - *t.beta2_pow, options.epsilon) {}

  template <bool kAmsgrad, typename V>
  PADDLE_EXT_INLINE void Apply(V grad, V& weight, V& m, V& v, V& largest_v) const {
    grad = Decayed(grad, weight, options_.gradient_decay);
    m = FirstMoment(m, grad, options_.beta1);
    // In this order, as in stock, a gradient up to 5e20 still fits.
    v = options_.beta2 * v + (1 - options_.beta2) * grad * grad;
    largest_v = kAmsgrad ? (v < largest_v ? largest_v : v) : v;
    weight =
        DecayAndDescend(weight, correction_.Direction(m, largest_v), rate_, options_.weight_decay);
  }

 private:
  AdamOptions<T> options_;
  T rate_;
  AdamCorrection<T> correction_;
};

// Once all of a tensor's elements are done. Each tensor has its own powers, and so its own clock.
template <typename T>
PADDLE_EXT_INLINE void EndAdamStep(const AdamTensor<T>& t, const AdamOptions<T>& options) {
  *t.beta1_pow *= options.beta1;
  *t.beta2_pow *= options.beta2;
}

}  // namespace paddle_ext
