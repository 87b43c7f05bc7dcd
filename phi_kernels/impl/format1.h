// The ops of ops_format1.yaml, on today's launchers.
#pragma once

#include "phi_kernels/impl/exchange.h"
#include "phi_kernels/infermeta/format1.h"

namespace paddle_ext {

// A kernel with no data_type gets no T.
#define PADDLE_EXT_KERNEL(Name, Stage, statement)               \
  template <typename T = void, typename Context, typename Args> \
  void Name##Stage(const Context& dev_ctx, const Args& a) {     \
    constexpr Codec codec = Codec::k##Name;                     \
    statement;                                                  \
  }
#define PADDLE_EXT_KERNELS(Name)                                                         \
  PADDLE_EXT_KERNEL(Name, Encode, RunEncode(dev_ctx, a, codec))                          \
  PADDLE_EXT_KERNEL(Name, Reduce, RunReduce(dev_ctx, a, codec, a.first_row))             \
  PADDLE_EXT_KERNEL(Name, Moments,                                                       \
                    RunMoments(dev_ctx, a, codec, a.first_row, codec != Codec::kDense))  \
  PADDLE_EXT_KERNEL(Name, Sgd,                                                           \
                    RunMomentum<T>(dev_ctx, a, ArrivalOf(a, codec, 1, a.reduced), a.mu)) \
  PADDLE_EXT_KERNEL(Name, Adamw, RunDescend<T>(dev_ctx, a, codec))
PADDLE_EXT_FOR_EACH_FORMAT1_CODEC(PADDLE_EXT_KERNELS)

}  // namespace paddle_ext
