// Stochastic average gradient (Schmidt, Le Roux and Bach, 2013).
#pragma once

#include "phi_kernels/funcs/types.h"

namespace paddle_ext {

inline constexpr int64_t kAsgdChunk = 1024;
inline constexpr int64_t kInt8Block = 256;
inline constexpr float kInt8Levels = 127;

template <typename T>
struct AsgdTensor {
  Weights weights;
  Array grad;
  T* d;
  Array y;         // [batch_num, numel]
  float* y_scale;  // [batch_num, blocks], for an int8 history
  int64_t* m;
  int32_t* filled;  // null, or a flag for each slot and then their sum
  int64_t numel;
  int64_t batch_num;
};

template <typename T>
struct AsgdOptions {
  const T* learning_rate;
  const int64_t* batch_index;  // null: the slot follows the step count
  const bool* skip_update;
  T lr_scale;
  T weight_decay;
};

// What one tensor's step needs beyond its arrays.
template <typename T>
struct AsgdStep {
  int64_t slot;
  int64_t refresh_phase;
  T rate;
  T weight_decay;

  // Summing every n-th chunk of d afresh washes out rounding, spikes and NaNs within n steps.
  PADDLE_EXT_INLINE bool Refreshes(int64_t chunk, int64_t batch_num) const {
    return chunk % batch_num == refresh_phase;
  }
};

// Advances a tensor's counters, and returns the step that they described.
template <typename T>
PADDLE_EXT_INLINE AsgdStep<T> BeginAsgdStep(const AsgdTensor<T>& t, const AsgdOptions<T>& options) {
  const int64_t steps = (*t.m)++;
  const int64_t slot = options.batch_index ? *options.batch_index : steps % t.batch_num;
  int64_t in_use = Min(steps + 1, t.batch_num);
  if (t.filled) {
    int32_t& count = t.filled[t.batch_num];
    // The steps taken before the flags existed filled the slots in order.
    if (count == 0) {
      while (count < Min(steps, t.batch_num)) t.filled[count++] = 1;
    }
    count += !t.filled[slot];
    t.filled[slot] = 1;
    in_use = count;
  }
  const T rate = *options.learning_rate * options.lr_scale / static_cast<T>(in_use);
  return {slot, steps % t.batch_num, rate, options.weight_decay};
}

template <typename V>
PADDLE_EXT_INLINE V ReplaceInSum(V sum, V leaving, V entering) {
  return sum - leaving + entering;
}

template <typename V, typename T>
PADDLE_EXT_INLINE V AsgdDescend(V weight, V sum, const AsgdStep<T>& step) {
  return weight - step.rate * sum;
}

}  // namespace paddle_ext
