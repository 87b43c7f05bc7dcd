// Works on the paddle::Tensor inside a Python tensor, which follows the object's header: see
// paddle/utils/pybind.h.
#include <algorithm>

#include "phi_kernels/funcs/codec.h"
#include "phi_kernels/glue/guarded.h"
#include "phi_kernels/glue/op.h"

namespace paddle_ext::glue {

// `tensor` is said to be float32 with this short name, shape and data, and to have `room` bytes.
extern "C" Status paddle_ext_check_layout(const paddle::Tensor* tensor, int64_t room,
                                          const char* name, int64_t rows, int64_t columns,
                                          const void* data) noexcept {
  return Guarded([&] {
    PADDLE_EXT_REQUIRE(room >= static_cast<int64_t>(sizeof(*tensor)),
                       "A Python tensor has room for only %d bytes.", room);
    // A short string lies inside its object, so no pointer is followed until this has held.
    const auto offset = tensor->name().data() - reinterpret_cast<const char*>(tensor);
    PADDLE_EXT_REQUIRE(0 <= offset && offset < room && tensor->name() == name,
                       "A Python tensor's name, %s, is not where it should be.", name);
    const auto* dense = dynamic_cast<const phi::DenseTensor*>(tensor->impl().get());
    PADDLE_EXT_REQUIRE(dense && dense->meta().dims == phi::make_ddim({rows, columns}) &&
                           dense->meta().strides == phi::make_ddim({columns, int64_t{1}}) &&
                           dense->meta().dtype == phi::DataType::FLOAT32 &&
                           dense->meta().offset == 0 && dense->data() == data,
                       "The shape, type or data of %s is not where it should be.", name);
    // Kernels copy tensors, with Paddle's constructor, into as many bytes as the header says.
    alignas(phi::DenseTensor) unsigned char bytes[2 * sizeof(phi::DenseTensor)];
    std::fill(std::begin(bytes), std::end(bytes), 0xA5);
    auto* copy = new (bytes) phi::DenseTensor(*dense);
    const bool fits = std::all_of(bytes + sizeof(*copy), std::end(bytes),
                                  [](const volatile unsigned char& x) { return x == 0xA5; });
    copy->~DenseTensor();
    PADDLE_EXT_REQUIRE(fits, "A DenseTensor takes more than %d bytes.", sizeof(*copy));
  });
}

// Of the tensors' names and types.
extern "C" Status paddle_ext_digest(const int64_t* addresses, int64_t count, int64_t header_bytes,
                                    uint64_t* digest) noexcept {
  return Guarded([&] {
    for (int64_t i = 0; i < count; ++i) {
      const auto& tensor = *reinterpret_cast<const paddle::Tensor*>(addresses[i] + header_bytes);
      const int dtype = tensor.impl() ? static_cast<int>(tensor.impl()->dtype()) : 0;
      *digest = Mix64(*digest + std::hash<std::string>()(tensor.name()) + dtype);
    }
  });
}

// Fills a row of `Facts` in tensor_list.py for each tensor that is dense and has data. The other
// rows stay zero, as do those whose address is 0.
extern "C" Status paddle_ext_describe(const int64_t* addresses, int64_t count, int64_t header_bytes,
                                      int64_t (*rows)[6]) noexcept {
  return Guarded([&] {
    static const paddle::Tensor kAbsent;
    std::vector<const paddle::Tensor*> tensors(count, &kAbsent);
    for (int64_t i = 0; i < count; ++i) {
      if (addresses[i]) tensors[i] = reinterpret_cast<paddle::Tensor*>(addresses[i] + header_bytes);
    }
    Prefetch(tensors);
    for (int64_t i = 0; i < count; ++i) {
      const phi::DenseTensor* dense = DenseOf(*tensors[i]);
      if (!dense || !dense->initialized()) continue;
      const phi::Place& place = dense->place();
      const bool is_on_cpu = place.GetType() == phi::AllocationType::CPU;
      const int64_t row[] = {
          reinterpret_cast<int64_t>(dense->data()),
          dense->numel(),
          is_on_cpu ? 1 : static_cast<int>(place.GetType()) << 8 | place.GetDeviceId(),
          IsContiguous(dense->meta()),
          dense->dtype() == DataType::FLOAT32,
          dense->dtype() == DataType::FLOAT64};
      std::copy(std::begin(row), std::end(row), rows[i]);
    }
  });
}

// Turns a contiguous tensor, in place, into a view of itself from the element `first` on.
extern "C" Status paddle_ext_narrow(paddle::Tensor* tensor, int64_t first, const int64_t* shape,
                                    int64_t rank) noexcept {
  return Guarded([&] {
    PADDLE_EXT_REQUIRE(tensor->is_dense_tensor(), "%s must be dense.", tensor->name());
    auto view =
        std::make_shared<phi::DenseTensor>(*static_cast<phi::DenseTensor*>(tensor->impl().get()));
    phi::DenseTensorMeta meta(view->dtype(), phi::DDim(shape, rank));
    meta.offset = view->meta().offset + first * phi::SizeOf(view->dtype());
    view->set_meta(meta);
    tensor->set_impl(std::move(view));
  });
}

// Makes a Python tensor another name for a program's.
extern "C" Status paddle_ext_share(paddle::Tensor* to, const paddle::Tensor* from) noexcept {
  return Guarded([&] { to->set_impl(from->impl()); });
}

}  // namespace paddle_ext::glue
