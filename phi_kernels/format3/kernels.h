// Format 3's decode_ is today's, with neither marks nor sketches.
#pragma once

#include "phi_kernels/impl/exchange.h"

namespace paddle_ext {

template <typename Args, typename Absent, typename AbsentList>
struct Unmasked : Args {
  AbsentList marks{};
  Absent sums{};
};

template <typename Args>
void Format3DecodeInferMeta(const Args& a) {
  DecodeInferMeta(Unmasked<Args, Meta, MetaList>{a});
}

template <typename Context, typename Args>
void Format3Decode(const Context& dev_ctx, const Args& a) {
  Decode(dev_ctx, Unmasked<Args, paddle::optional<phi::DenseTensor>, paddle::optional<Tensors>>{a});
}

}  // namespace paddle_ext
