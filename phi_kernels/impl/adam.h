#pragma once

#include "phi_kernels/impl/tensors.h"

namespace paddle_ext {

template <typename Param, typename Context, typename Args>
void Adam(const Context& dev_ctx, const Args& a) {
  using T = Math<Param>;
  const T decay = static_cast<T>(a.weight_decay);
  const AdamOptions<T> options{LearningRate<T>(dev_ctx, a), Data<bool>(a.skip_update),
                               static_cast<T>(a.beta1),     static_cast<T>(a.beta2),
                               static_cast<T>(a.epsilon),   static_cast<T>(a.lr_scale),
                               a.decoupled ? 0 : decay,     a.decoupled ? decay : 0};
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return AdamTensor<T>{WeightsOf(a, i),
                         ArrayOf(*a.grad[i]),
                         ArrayOf(*a.moment1_out[i]),
                         ArrayOf(*a.moment2_out[i]),
                         a.moment2_max ? ArrayOf(*a.moment2_max_out[i]) : Array{},
                         Data<T>(a.beta1_pow_out, i),
                         Data<T>(a.beta2_pow_out, i),
                         a.param[i]->numel()};
  });
  if constexpr (kOnHost<Context>) {
    for (const auto& t : tensors) {
      PADDLE_EXT_REQUIRE(*t.beta1_pow < 1 && *t.beta2_pow < 1,
                         "adam_: beta1_pow and beta2_pow must be below 1, but are %g and %g.",
                         *t.beta1_pow, *t.beta2_pow);
    }
  }
  Launch(DeviceOf(dev_ctx), tensors, options);
}

}  // namespace paddle_ext
