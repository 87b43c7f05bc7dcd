#pragma once

#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

template <typename Args>
void MomentumInferMeta(const Args& a) {
  CheckUpdate(a);
  const DataType dtype = a.param[0].dtype(), math_type = MathType(dtype);
  for (size_t i = 0; i < a.param.size(); ++i) {
    a.grad[i].Is({dtype, math_type}).Holds(a.param[i].numel());
    a.velocity[i].Is({math_type}).Holds(a.param[i].numel());
  }
}

}  // namespace paddle_ext
