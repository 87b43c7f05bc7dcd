#pragma once

#include "phi_kernels/impl/tensors.h"

namespace paddle_ext {

template <typename Context, typename Args>
void Summarise(const Context& dev_ctx, const Args& a) {
  const SummaryOptions options{Data<float>(a.bounds), a.bounds ? a.bounds->numel() : 0};
  const auto tensors = Table(a.x.size(), [&](size_t i) {
    return SummaryTensor{ArrayOf(*a.x[i]), a.x[i]->numel(),
                         Data<double>(*a.table_out) + a.row[i] * options.Columns()};
  });
  LaunchSummary(DeviceOf(dev_ctx), tensors, options);
}

}  // namespace paddle_ext
