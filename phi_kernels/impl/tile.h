#pragma once

#include "phi_kernels/impl/tensors.h"

namespace paddle_ext {

// InferMeta has refused the half types.
template <typename T, typename Args>
Tile<Math<T>> TileOf(const Args& a) {
  return {Data<Math<T>>(a.logits), a.logits.dims()[0], a.logits.dims()[1], a.diagonal};
}

template <typename T, typename Context, typename Args>
void FoldTile(const Context& dev_ctx, const Args& a) {
  LaunchFold(DeviceOf(dev_ctx), TileOf<T>(a),
             {Data<double>(*a.row_totals_out), Data<double>(*a.column_totals_out)});
}

template <typename T, typename Context, typename Args>
void WeighTile(const Context& dev_ctx, const Args& a) {
  LaunchWeigh(DeviceOf(dev_ctx), TileOf<T>(a),
              {Data<Math<T>>(a.row_totals), Data<Math<T>>(a.column_totals)});
}

}  // namespace paddle_ext
