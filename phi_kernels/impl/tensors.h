// From PHI's tensors and contexts to the raw pointers that launchers take.
#pragma once

#include <cmath>
#include <type_traits>

#include "phi_kernels/cpu/launch.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

using Tensors = std::vector<const phi::DenseTensor*>;
using Outputs = std::vector<phi::DenseTensor*>;

template <typename T>
using Math = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Values can be checked only where reading them costs no synchronisation.
template <typename Context>
constexpr bool kOnHost = std::is_same_v<Context, phi::CPUContext>;

inline Cpu DeviceOf(const phi::CPUContext&) { return {}; }

// A tensor with no elements may have no storage. The glue has checked that any other has.
template <typename T>
T* Data(const phi::DenseTensor& tensor) {
  // Not through its phi::Allocation, whose methods are virtual only from Paddle 3.3 on.
  return tensor.numel() ? static_cast<T*>(const_cast<void*>(tensor.data())) : nullptr;
}

template <typename T>
T* Data(const paddle::optional<phi::DenseTensor>& tensor) {
  return tensor ? Data<T>(*tensor) : nullptr;
}

// An optional list that is absent is empty.
template <typename T>
T* Data(const Outputs& list, size_t i) {
  return list.empty() ? nullptr : Data<T>(*list[i]);
}

inline Array ArrayOf(const phi::DenseTensor& tensor) {
  const DataType dtype = tensor.dtype();
  return {Data<void>(tensor), dtype == DataType::FLOAT32    ? DType::kFloat32
                              : dtype == DataType::FLOAT64  ? DType::kFloat64
                              : dtype == DataType::FLOAT16  ? DType::kFloat16
                              : dtype == DataType::BFLOAT16 ? DType::kBfloat16
                                                            : DType::kInt8};
}

template <typename Args>
Weights WeightsOf(const Args& a, size_t i) {
  const Array param = ArrayOf(*a.param_out[i]);
  return {param, a.master_param ? ArrayOf(*a.master_param_out[i]) : param};
}

template <typename T, typename Context, typename Args>
const T* LearningRate(const Context&, const Args& a) {
  const T* rate = Data<T>(a.learning_rate);
  if constexpr (kOnHost<Context>) {
    // A schedule that ends at zero may round to just below it.
    PADDLE_EXT_REQUIRE(std::isfinite(*rate) && *rate > -1e-12,
                       "%s: learning_rate must be finite and not negative, but is %g.", a.kOp,
                       *rate);
  }
  return rate;
}

template <typename Make>
auto Table(size_t size, Make make) {
  std::vector<decltype(make(0))> table;
  table.reserve(size);
  for (size_t i = 0; i < size; ++i) table.push_back(make(i));
  return table;
}

}  // namespace paddle_ext
