#pragma once

#include "phi_kernels/impl/tensors.h"

namespace paddle_ext {

template <typename Param, typename Context, typename Args>
void Momentum(const Context& dev_ctx, const Args& a) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return PlainMomentumTensor<T>{WeightsOf(a, i), ArrayOf(*a.grad[i]), Data<T>(a.velocity_out, i),
                                  a.param[i]->numel()};
  });
  const MomentumRule<T> rule{static_cast<T>(a.momentum), static_cast<T>(a.weight_decay), 1,
                             a.use_nesterov};
  Launch(DeviceOf(dev_ctx), tensors,
         PlainMomentumOptions<T>{LearningRate<T>(dev_ctx, a), Data<bool>(a.skip_update),
                                 static_cast<T>(a.lr_scale), rule});
}

}  // namespace paddle_ext
