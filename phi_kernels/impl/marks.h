#pragma once

#include "phi_kernels/impl/tensors.h"

namespace paddle_ext {

template <typename Context, typename Args>
void MarkNonzero(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.x.size(), [&](size_t i) {
    return MarkTensor{ArrayOf(*a.x[i]), a.x[i]->numel(), Data<uint32_t>(a.marks_out, i),
                      Data<unsigned long long>(*a.counts_out) + 2 * i};
  });
  Launch(DeviceOf(dev_ctx), tensors, MarkOptions{Data<bool>(a.skip_update)});
}

template <typename Context, typename Args>
void KeepMarked(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.x.size(), [&](size_t i) {
    return MarkTensor{ArrayOf(*a.x_out[i]), a.x[i]->numel(), Data<uint32_t>(*a.marks[i]), nullptr};
  });
  Launch(DeviceOf(dev_ctx), tensors, KeepOptions{});
}

}  // namespace paddle_ext
