// Adam (Kingma and Ba, 2015), and AdamW's decoupled decay (Loshchilov and Hutter, 2019).
#pragma once

#include "phi_kernels/funcs/types.h"

namespace paddle_ext {

template <typename V, typename T>
PADDLE_EXT_INLINE V MovingAverage(V average, V value, T beta) {
  return beta * average + (1 - beta) * value;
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

}  // namespace paddle_ext
