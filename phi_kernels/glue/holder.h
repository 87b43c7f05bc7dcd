#pragma once

#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {

// DenseTensor::Holder(), which Paddle 2.6 leaves out of the headers that it ships.
inline const std::shared_ptr<phi::Allocation>& HolderOf(const phi::DenseTensor& tensor) {
  struct Access : phi::DenseTensor {
    using phi::DenseTensor::holder_;
  };
  return tensor.*&Access::holder_;
}

}  // namespace paddle_ext
