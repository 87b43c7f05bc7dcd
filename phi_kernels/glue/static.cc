// How static programs reach an op: through Paddle's custom-op interface.
#include <locale>
#include <sstream>

#include "phi_kernels/glue/op.h"

namespace paddle_ext::glue {
namespace {

std::string SlotName(const char* name, const Op::Input& input, bool keep_lists) {
  const std::string slot = input.is_list && keep_lists ? paddle::Vec(name) : name;
  return input.optional ? paddle::Optional(slot) : slot;
}

// The in-place declaration is what keeps a write through pruning and passes.
void RegisterForm(const Op& op, paddle::KernelFunc run, const char* suffix, bool keep_lists) {
  std::vector<std::string> inputs, outputs, attrs;
  std::unordered_map<std::string, std::string> inplace;
  for (const auto& input : op.inputs) inputs.push_back(SlotName(input.name, input, keep_lists));
  for (const auto& attr : op.attrs) attrs.push_back(attr.declaration);
  for (const auto& output : op.outputs) {
    outputs.push_back(SlotName(output.name, op.inputs[output.input], keep_lists));
    inplace[inputs[output.input]] = outputs.back();
  }
  paddle::OpMetaInfoBuilder builder(op.registered_name + suffix, 0);
  builder.Inputs(std::move(inputs)).Outputs(std::move(outputs)).Attrs(std::move(attrs));
  builder.SetInplaceMap(std::move(inplace)).SetKernelFn(run);
}

phi::Attribute ReadAttr(AttrType type, const paddle::any& carried) {
  if (type == AttrType::kBool) return paddle::any_cast<bool>(carried);
  if (type == AttrType::kInt) return paddle::any_cast<int64_t>(carried);
  if (type == AttrType::kInts) return paddle::any_cast<std::vector<int64_t>>(carried);
  std::istringstream text(paddle::any_cast<std::string>(carried));
  text.imbue(std::locale::classic());
  double value = 0;
  PADDLE_EXT_REQUIRE(text >> value, "An attribute must be a finite number, but is %s.", text.str());
  return value;
}

}  // namespace

bool RegisterCustomOp(const Op& op, paddle::KernelFunc run) {
  RegisterForm(op, run, "", /*keep_lists=*/true);
  // A list op fails when a legacy program is translated to PIR.
  RegisterForm(op, run, "_legacy", /*keep_lists=*/false);
  return true;
}

Call CallOf(const Op& op, paddle::CustomOpKernelContext& context) {
  Call call;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    auto& tensors = call.inputs.emplace_back();
    const auto [begin, end] = context.InputRangeAt(i);
    // An optional input that is absent arrives as one undefined tensor.
    for (size_t j = begin; j < end && context.InputAt(begin).defined(); ++j) {
      tensors.push_back(&context.InputAt(j));
    }
  }
  for (size_t i = 0; i < op.attrs.size(); ++i) {
    call.attrs.push_back(ReadAttr(op.attrs[i].type, context.Attrs()[i]));
  }
  return call;
}

}  // namespace paddle_ext::glue
