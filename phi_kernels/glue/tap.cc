// An op that shows a running program's tensors to Python, which PIR has no op for.
#include "phi_kernels/glue/op.h"

namespace paddle_ext::glue {
namespace {

// Called without the GIL. The tensors are valid until it returns.
using Listener = void (*)(int64_t token, int64_t first, int64_t count,
                          const paddle::Tensor* const* tensors);

Listener listener = nullptr;

// Each tap rewrites `turn`, which keeps the taps alive and in order.
const Op kTap{
    "tap",
    "paddle_ext_tap",
    {{"x", true, false, false}, {"turn", false, false, false}},
    {{"token: int64_t", AttrType::kInt}, {"index: std::vector<int64_t>", AttrType::kInts}},
    {{"turn_out", 1}},
    kAnyType,
    nullptr};

const bool kRegistered = RegisterCustomOp(kTap, [](paddle::CustomOpKernelContext* context) {
  const Call call = CallOf(kTap, *context);
  if (!listener) return;
  listener(paddle::get<int64_t>(call.attrs[0]),
           paddle::get<std::vector<int64_t>>(call.attrs[1]).at(0), call.inputs[0].size(),
           call.inputs[0].data());
});

}  // namespace

extern "C" void paddle_ext_listen(Listener given) { listener = given; }

// Makes a Python tensor another name for a program's: see dynamic.cc.
extern "C" void paddle_ext_share(paddle::Tensor* to, const paddle::Tensor* from) {
  to->set_impl(from->impl());
}

}  // namespace paddle_ext::glue
