// Paddle 2.6's DenseTensor ends in a oneDNN handle, but its wheel lacks oneDNN's headers. Without
// the handle the class is too small here, and Paddle overruns every copy that a kernel makes.
// CMake includes this file first. Paddle's header then includes it again, and gets nothing.
#pragma once

#include <memory>

#include "paddle/phi/core/allocator.h"
#include "paddle/phi/core/storage_properties.h"
#include "paddle/phi/core/stream.h"
#include "paddle/phi/core/tensor_base.h"
#include "paddle/phi/core/tensor_meta.h"

namespace dnnl {
struct memory {
  using desc = std::shared_ptr<void>;
};
}  // namespace dnnl

#define PADDLE_WITH_DNNL
#include "paddle/phi/core/dense_tensor.h"
#undef PADDLE_WITH_DNNL
