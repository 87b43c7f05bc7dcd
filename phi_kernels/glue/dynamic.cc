// How dynamic mode reaches an op: by a plain call. Paddle's custom-op interface spends microseconds
// on each tensor of each list, which for a small model is several times the whole update.
#include "phi_kernels/funcs/codec.h"
#include "phi_kernels/glue/op.h"

namespace paddle_ext::glue {
namespace {

// _paddle/direct.py knows these by their values.
enum Status : int { kDone, kNotContiguous, kInvalidArgument, kFailed };

thread_local std::string last_error;

// A Python tensor is an object header and then a paddle::Tensor: see paddle/utils/pybind.h.
Call Unpack(const Op& op, const int64_t* words, int64_t header_bytes) {
  Call call;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    for (const paddle::Tensor*& tensor : call.inputs.emplace_back(*words++)) {
      tensor = reinterpret_cast<const paddle::Tensor*>(*words++ + header_bytes);
    }
  }
  for (const Op::Attr& attr : op.attrs) {
    const int64_t word = *words++;
    if (attr.type == AttrType::kBool) call.attrs.emplace_back(word != 0);
    if (attr.type == AttrType::kInt) call.attrs.emplace_back(word);
    if (attr.type == AttrType::kDouble) call.attrs.emplace_back(BitCast<double>(word));
    if (attr.type == AttrType::kInts) {
      call.attrs.emplace_back(std::vector<int64_t>(words, words + word));
      words += word;
    }
  }
  return call;
}

}  // namespace
}  // namespace paddle_ext::glue

// `words` holds each input's length and the addresses of its Python tensors, then the attributes.
extern "C" int paddle_ext_call(int64_t op_index, const int64_t* words, int64_t header_bytes) {
  using namespace paddle_ext::glue;
  try {
    const Op& op = OpAt(op_index);
    return Run(op, Unpack(op, words, header_bytes), true) ? kDone : kNotContiguous;
  } catch (const std::exception& error) {
    last_error = error.what();
    return last_error.find("InvalidArgument") == std::string::npos ? kFailed : kInvalidArgument;
  }
}

extern "C" uint64_t paddle_ext_digest(const int64_t* addresses, int64_t count,
                                      int64_t header_bytes) {
  uint64_t digest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto& tensor = *reinterpret_cast<const paddle::Tensor*>(addresses[i] + header_bytes);
    const int dtype = tensor.impl() ? static_cast<int>(tensor.impl()->dtype()) : 0;
    digest = paddle_ext::Mix64(digest + std::hash<std::string>()(tensor.name()) + dtype);
  }
  return digest;
}

// Turns a contiguous Python tensor, in place, into a view of itself from the element `first` on.
extern "C" void paddle_ext_narrow(paddle::Tensor* tensor, int64_t first, const int64_t* shape,
                                  int64_t rank) {
  auto view =
      std::make_shared<phi::DenseTensor>(*static_cast<phi::DenseTensor*>(tensor->impl().get()));
  phi::DenseTensorMeta meta(view->dtype(), phi::DDim(shape, rank));
  meta.offset = view->meta().offset + first * phi::SizeOf(view->dtype());
  view->set_meta(meta);
  tensor->set_impl(std::move(view));
}

extern "C" const char* paddle_ext_last_error() { return paddle_ext::glue::last_error.c_str(); }
