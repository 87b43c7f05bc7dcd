// The contrastive loss as one op of a program. Python walks the tiles and runs the collectives.
#include "phi_kernels/glue/op.h"

namespace paddle_ext::glue {
namespace {

// Called without the GIL, with the op's attributes and tensors. It writes any error's message.
using Solver = void (*)(const int64_t* attrs, const paddle::Tensor* const* tensors, char* error,
                        int64_t error_size);

Solver solver = nullptr;

// Each op rewrites `turn`, so that every rank runs a program's losses in the same order.
const Op kContrastive{"contrastive",
                      "paddle_ext_contrastive",
                      {{"image", false, false, false},
                       {"text", false, false, false},
                       {"scale", false, false, false},
                       {"loss", false, false, false},
                       {"image_slope", false, false, false},
                       {"text_slope", false, false, false},
                       {"scale_slope", false, false, false},
                       {"turn", false, false, false}},
                      {{"group: int64_t", AttrType::kInt},
                       {"wire: int64_t", AttrType::kInt},
                       {"wanted: int64_t", AttrType::kInt}},
                      {{"loss_out", 3},
                       {"image_slope_out", 4},
                       {"text_slope_out", 5},
                       {"scale_slope_out", 6},
                       {"turn_out", 7}},
                      kAnyType,
                      nullptr};

const bool kRegistered = RegisterCustomOp(kContrastive, [](paddle::CustomOpKernelContext* context) {
  const Call call = CallOf(kContrastive, *context);
  std::vector<int64_t> attrs;
  for (const auto& attr : call.attrs) attrs.push_back(paddle::get<int64_t>(attr));
  std::vector<const paddle::Tensor*> tensors;
  for (const auto& input : call.inputs) tensors.push_back(input.at(0));
  PADDLE_EXT_REQUIRE(solver, "The contrastive loss needs Python: import paddle_ext.");
  char error[1024] = {};
  solver(attrs.data(), tensors.data(), error, sizeof(error) - 1);
  PADDLE_EXT_REQUIRE(!error[0], "%s", std::string(error));
});

}  // namespace

extern "C" void paddle_ext_solve_with(Solver given) { solver = given; }

}  // namespace paddle_ext::glue
