#pragma once

#include "phi_kernels/impl/tensors.h"

namespace paddle_ext {

template <typename Param, typename Context, typename Args>
void Asgd(const Context& dev_ctx, const Args& a) {
  using T = Math<Param>;
  const AsgdOptions<T> options{LearningRate<T>(dev_ctx, a), Data<int64_t>(a.batch_index),
                               Data<bool>(a.skip_update), static_cast<T>(a.lr_scale),
                               static_cast<T>(a.weight_decay)};
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return AsgdTensor<T>{WeightsOf(a, i),
                         ArrayOf(*a.grad[i]),
                         Data<T>(a.d_out, i),
                         ArrayOf(*a.y_out[i]),
                         Data<float>(a.y_scale_out, i),
                         Data<int64_t>(a.m_out, i),
                         Data<int32_t>(a.filled_out, i),
                         a.param[i]->numel(),
                         a.y[i]->dims()[0]};
  });
  if constexpr (kOnHost<Context>) {
    for (const auto& t : tensors) {
      const int64_t index = options.batch_index ? *options.batch_index : 0;
      PADDLE_EXT_REQUIRE(index >= 0 && index < t.batch_num,
                         "asgd_: the batch index must be in [0, %d), but is %d.", t.batch_num,
                         index);
      PADDLE_EXT_REQUIRE(*t.m >= 0, "asgd_: m must not be negative, but is %d.", *t.m);
    }
  }
  Launch(DeviceOf(dev_ctx), tensors, options);
}

}  // namespace paddle_ext
