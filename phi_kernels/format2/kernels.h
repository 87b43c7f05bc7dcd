// Format 2's ops are later ones, with nothing in the arguments that have been added since.
#pragma once

#include "phi_kernels/format3/kernels.h"

namespace paddle_ext {

template <typename Args, typename Absent>
struct WithAdditions : Args {
  Absent token_squares{}, token_roots{};
  std::vector<int64_t> first_token{}, sketch_ends{};
  int64_t uncorrected_steps = 0;
  double keep = 0;
};

// A kernel with no data_type gets no Param.
#define PADDLE_EXT_FORMAT2_OP(Name, Later)                                                \
  template <typename Args>                                                                \
  void Format2##Name##InferMeta(const Args& a) {                                          \
    Later##InferMeta(WithAdditions<Args, Meta>{a});                                       \
  }                                                                                       \
  template <typename... Param, typename Context, typename Args>                           \
  void Format2##Name(const Context& dev_ctx, const Args& a) {                             \
    Later<Param...>(dev_ctx, WithAdditions<Args, paddle::optional<phi::DenseTensor>>{a}); \
  }
PADDLE_EXT_FORMAT2_OP(Measure, Measure)
PADDLE_EXT_FORMAT2_OP(SketchNorm, SketchNorm)
PADDLE_EXT_FORMAT2_OP(Decode, Format3Decode)
PADDLE_EXT_FORMAT2_OP(DecodeAdamw, DecodeAdamw)
PADDLE_EXT_FORMAT2_OP(ReduceAdam, ReduceAdam)

template <typename Args>
void Format2DecodeMomentumInferMeta(const Args& a) {
  CheckSgd(a, CheckBits(a));
}

template <typename Param, typename Context, typename Args>
void Format2DecodeMomentum(const Context& dev_ctx, const Args& a) {
  RunSgd<Param>(dev_ctx, a, CodecOf(a.bits));
}

}  // namespace paddle_ext
