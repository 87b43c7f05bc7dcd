// Momentum's update, as paddle.optimizer.Momentum defines it.
#pragma once

#include "phi_kernels/funcs/exchange.h"

namespace paddle_ext {

template <typename T>
struct MomentumRule {
  T mu;
  T weight_decay;
  T rescale_grad;
  bool use_nesterov;

  template <typename V>
  PADDLE_EXT_INLINE void Apply(V grad, T rate, V& weight, V& velocity) const {
    grad = Decayed(grad * rescale_grad, weight, weight_decay);
    velocity = mu * velocity + grad;
    weight = weight - rate * (use_nesterov ? grad + mu * velocity : velocity);
  }
};

template <typename T>
struct PlainMomentumTensor {
  Weights weights;
  Array grad;
  T* velocity;
  int64_t numel;
};

template <typename T>
struct PlainMomentumOptions {
  const T* learning_rate;
  const bool* skip_update;
  T lr_scale;
  MomentumRule<T> rule;
};

// The gradient comes in packets.

template <typename T>
struct MomentumTensor {
  Span span;
  Weights weights;
  const float* clip_factor;  // may be null
  T* velocity;
};

template <typename T>
struct MomentumOptions : ApplyOptions<T> {
  MomentumRule<T> rule;

  PADDLE_EXT_INLINE MomentumRule<T> RuleOf(const MomentumTensor<T>& t) const {
    MomentumRule<T> own = rule;
    if (t.clip_factor) own.rescale_grad *= *t.clip_factor;
    return own;
  }
};

}  // namespace paddle_ext
