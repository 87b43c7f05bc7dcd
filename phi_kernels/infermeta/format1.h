// The ops of ops_format1.yaml have the codec in their names.
#pragma once

#include "phi_kernels/infermeta/exchange.h"

#define PADDLE_EXT_FOR_EACH_FORMAT1_CODEC(define) define(Dense) define(Binary) define(Ternary)

namespace paddle_ext {

#define PADDLE_EXT_INFER_META(Name, Stage, statement) \
  template <typename Args>                            \
  void Name##Stage##InferMeta(const Args& a) {        \
    constexpr Codec codec = Codec::k##Name;           \
    statement;                                        \
  }
#define PADDLE_EXT_INFER_METAS(Name)                                        \
  PADDLE_EXT_INFER_META(Name, Encode, CheckEncode(a, codec))                \
  PADDLE_EXT_INFER_META(Name, Reduce, CheckReduce(a, codec, a.first_row))   \
  PADDLE_EXT_INFER_META(Name, Moments, CheckMoments(a, codec, a.first_row)) \
  PADDLE_EXT_INFER_META(Name, Sgd, CheckApply(a, codec, 1, {&a.velocity}))  \
  PADDLE_EXT_INFER_META(Name, Adamw, CheckApply(a, codec, 1, {}))
PADDLE_EXT_FOR_EACH_FORMAT1_CODEC(PADDLE_EXT_INFER_METAS)

}  // namespace paddle_ext
