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

// Changes nothing, so that every thread can call it. The slot may be out of range.
template <typename T>
PADDLE_EXT_INLINE AsgdStep<T> PlanAsgdStep(const AsgdTensor<T>& t, const AsgdOptions<T>& options) {
  const int64_t steps = *t.m, phase = steps % t.batch_num;
  const int64_t slot = options.batch_index ? *options.batch_index : phase;
  int64_t in_use = Min(steps + 1, t.batch_num);
  if (t.filled && slot >= 0 && slot < t.batch_num) {
    // The steps taken before the flags existed filled the slots in order.
    const int64_t count = t.filled[t.batch_num], in_order = Min(steps, t.batch_num);
    in_use = count ? count + !t.filled[slot] : in_order + (slot >= in_order);
  }
  const T rate = *options.learning_rate * options.lr_scale / static_cast<T>(in_use);
  return {slot, phase, rate, options.weight_decay};
}

// Advances a tensor's counters, once all of its elements are done.
template <typename T>
PADDLE_EXT_INLINE void EndAsgdStep(const AsgdTensor<T>& t, int64_t slot) {
  const int64_t steps = (*t.m)++;
  if (!t.filled) return;
  int32_t& count = t.filled[t.batch_num];
  if (count == 0) {
    while (count < Min(steps, t.batch_num)) t.filled[count++] = 1;
  }
  count += !t.filled[slot];
  t.filled[slot] = 1;
}

// What one level of an int8 block is worth. Zero where its inverse would not be finite.
PADDLE_EXT_INLINE float Int8Scale(float largest) {
  const float scale = largest / kInt8Levels;
  return scale < 0x1p-126f ? 0 : scale;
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
