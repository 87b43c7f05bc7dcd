#pragma once

#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

template <typename Args>
void AdamInferMeta(const Args& a) {
  CheckUpdate(a);
  CheckAdamOptions(a);
  const DataType dtype = a.param[0].dtype(), math_type = MathType(dtype);
  const DataType moment_type = a.moment1[0].Is({dtype, math_type}).dtype();
  for (size_t i = 0; i < a.param.size(); ++i) {
    const int64_t numel = a.param[i].numel();
    a.grad[i].Is({dtype, math_type}).Holds(numel);
    for (const MetaList* moment : {&a.moment1, &a.moment2, &a.moment2_max}) {
      if (*moment) (*moment)[i].Is({moment_type}).Holds(numel);
    }
    a.beta1_pow[i].IsScalar(math_type);
    a.beta2_pow[i].IsScalar(math_type);
  }
}

}  // namespace paddle_ext
