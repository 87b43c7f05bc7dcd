// Ops of a program whose work is done in Python. _paddle/callback.py is the other end.
#include "phi_kernels/glue/op.h"

namespace paddle_ext::glue {
namespace {

// Called without the GIL. The tensors are valid until it returns. It writes any error's message.
using Callback = void (*)(const char* op, const int64_t* attrs, int64_t attr_count,
                          const paddle::Tensor* const* tensors, int64_t tensor_count, char* error,
                          int64_t error_size);

Callback callback = nullptr;

void CallPython(const Op& op, const std::vector<int64_t>& attrs,
                const std::vector<const paddle::Tensor*>& tensors) {
  PADDLE_EXT_REQUIRE(callback, "%s needs Python: import paddle_ext.", op.registered_name);
  char error[2048] = {};
  callback(op.registered_name.c_str(), attrs.data(), attrs.size(), tensors.data(), tensors.size(),
           error, sizeof(error) - 1);
  PADDLE_EXT_REQUIRE(!error[0], "%s", std::string(error));
}

// Python gets every input but the last, and of a list attribute only the first item.
template <const Op& op>
void Forward(paddle::CustomOpKernelContext* context) {
  Call call = CallOf(op, *context);
  std::vector<int64_t> attrs;
  for (size_t i = 0; i < op.attrs.size(); ++i) {
    const bool is_list = op.attrs[i].type == AttrType::kInts;
    attrs.push_back(is_list ? paddle::get<std::vector<int64_t>>(call.attrs[i]).at(0)
                            : paddle::get<int64_t>(call.attrs[i]));
  }
  call.inputs.pop_back();
  std::vector<const paddle::Tensor*> tensors;
  for (const auto& input : call.inputs) tensors.insert(tensors.end(), input.begin(), input.end());
  CallPython(op, attrs, tensors);
}

// Each op rewrites its last input, `turn`. That keeps it alive, and in one order on every rank.
const Op kTap{
    "tap",
    "paddle_ext_tap",
    {{"x", /*is_list=*/true}, {"turn"}},
    {{"token: int64_t", AttrType::kInt}, {"index: std::vector<int64_t>", AttrType::kInts}},
    {{"turn_out", 1}}};

const Op kContrastive{"contrastive",
                      "paddle_ext_contrastive",
                      {{"image"},
                       {"text"},
                       {"scale"},
                       {"loss"},
                       {"image_slope"},
                       {"text_slope"},
                       {"scale_slope"},
                       {"turn"}},
                      {{"group: int64_t", AttrType::kInt},
                       {"wire: int64_t", AttrType::kInt},
                       {"wanted: int64_t", AttrType::kInt}},
                      {{"loss_out", 3},
                       {"image_slope_out", 4},
                       {"text_slope_out", 5},
                       {"scale_slope_out", 6},
                       {"turn_out", 7}}};

const Op kCollective{"collective",
                     "paddle_ext_collective",
                     {{"x"}, {"result"}, {"turn"}},
                     {{"kind: int64_t", AttrType::kInt},
                      {"group_id: int64_t", AttrType::kInt},
                      {"group_size: int64_t", AttrType::kInt}},
                     {{"result_out", 1}, {"turn_out", 2}}};

const Op kBroadcast{
    "broadcast",
    "paddle_ext_broadcast",
    {{"x", /*is_list=*/true}, {"turn"}},
    {{"group_id: int64_t", AttrType::kInt}, {"group_size: int64_t", AttrType::kInt}},
    {{"x_out", 0}, {"turn_out", 1}}};

template <const Op&... ops>
bool Register() {
  return (RegisterCustomOp(ops, Forward<ops>) && ...);
}

const bool kRegistered = Register<kTap, kContrastive, kCollective, kBroadcast>();

// The one op for both of those in programs that were saved in format 1.
void Format1Collective(std::vector<paddle::Tensor>& tensors, paddle::Tensor& /*turn*/,
                       const std::string& kind, int64_t group_id, int64_t group_size) {
  std::vector<const paddle::Tensor*> given;
  for (const paddle::Tensor& tensor : tensors) given.push_back(&tensor);
  if (kind == "broadcast") return CallPython(kBroadcast, {group_id, group_size}, given);
  // The number is a _Kind of program_channel.py.
  CallPython(kCollective, {kind == "all_gather", group_id, group_size}, given);
}

}  // namespace

extern "C" void paddle_ext_call_back(Callback given) noexcept { callback = given; }

}  // namespace paddle_ext::glue

PD_BUILD_OP(paddle_ext_gloo)
    .Inputs({paddle::Vec("tensors"), "turn"})
    .Outputs({paddle::Vec("results"), "next_turn"})
    .Attrs({"kind: std::string", "group_id: int64_t", "group_size: int64_t"})
    .SetInplaceMap({{paddle::Vec("tensors"), paddle::Vec("results")}, {"turn", "next_turn"}})
    .SetKernelFn(PD_KERNEL(paddle_ext::glue::Format1Collective));
