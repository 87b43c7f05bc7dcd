// How dynamic mode reaches an op: by a plain call. Paddle's custom-op interface spends microseconds
// on each tensor of each list, which for a small model is several times the whole update.
#include "phi_kernels/funcs/codec.h"
#include "phi_kernels/glue/guarded.h"
#include "phi_kernels/glue/op.h"

namespace paddle_ext::glue {
namespace {

// A Python tensor is an object header and then a paddle::Tensor: see tensor.cc.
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

// `words` holds each input's length and the addresses of its Python tensors, then the attributes.
extern "C" Status paddle_ext_call(int64_t op_index, const int64_t* words,
                                  int64_t header_bytes) noexcept {
  bool is_contiguous = true;
  const Status status = Guarded([&] {
    const Op& op = OpAt(op_index);
    is_contiguous = Run(op, Unpack(op, words, header_bytes), true);
  });
  return is_contiguous ? status : kNotContiguous;
}

extern "C" const char* paddle_ext_last_error() noexcept { return last_error.c_str(); }

}  // namespace paddle_ext::glue
