#include "phi_kernels/glue/op.h"

#include <locale>
#include <sstream>

#include "paddle/phi/api/include/context_pool.h"

namespace paddle_ext::glue {
namespace {

// An optional input that is absent arrives as one undefined tensor.
paddle::Tensor* First(paddle::CustomOpKernelContext& call, int input) {
  const auto& [begin, end] = call.InputRangeAt(input);
  return begin < end && call.MutableInputAt(begin).defined() ? &call.MutableInputAt(begin)
                                                             : nullptr;
}

// Where the kernel runs. Tensors with no elements may have no place.
phi::Place PlaceOf(paddle::CustomOpKernelContext& call) {
  for (const paddle::Tensor& tensor : *call.AllMutableInput()) {
    if (tensor.defined() && tensor.initialized()) return tensor.place();
  }
  return phi::CPUPlace();
}

const phi::Kernel& SelectKernel(const Op& op, paddle::CustomOpKernelContext& call,
                                const phi::Place& place) {
  const phi::DataType dtype = op.data_type_input == kAnyType
                                  ? phi::DataType::UINT8
                                  : First(call, op.data_type_input)->dtype();
  const phi::KernelKey key(phi::TransToPhiBackend(place), phi::DataLayout::ALL_LAYOUT, dtype);
  // Paddle's fallback to a CPU kernel is not wanted: it would be handed device pointers.
  const phi::Kernel& kernel = phi::KernelFactory::Instance().SelectKernel(op.registered_name, key);
  PADDLE_EXT_REQUIRE(kernel.IsValid(), "%s has no kernel for %s tensors on %s.", op.name,
                     phi::DataTypeToString(dtype), place.DebugString());
  return kernel;
}

std::string SlotName(const char* name, const Op::Input& input, bool keep_lists) {
  const std::string slot = input.is_list && keep_lists ? paddle::Vec(name) : name;
  return input.optional ? paddle::Optional(slot) : slot;
}

void RegisterForm(const Op& op, paddle::KernelFunc run, const char* suffix, bool keep_lists,
                  bool declare_outputs) {
  std::vector<std::string> inputs, outputs, attrs;
  std::unordered_map<std::string, std::string> inplace;
  for (const auto& input : op.inputs) inputs.push_back(SlotName(input.name, input, keep_lists));
  for (const auto& attr : op.attrs) attrs.push_back(attr.declaration);
  paddle::OpMetaInfoBuilder builder(op.registered_name + suffix, 0);
  if (declare_outputs) {
    for (const auto& output : op.outputs) {
      outputs.push_back(SlotName(output.name, op.inputs[output.input], keep_lists));
      inplace[inputs[output.input]] = outputs.back();
    }
  }
  builder.Inputs(std::move(inputs)).Outputs(std::move(outputs)).Attrs(std::move(attrs));
  builder.SetInplaceMap(std::move(inplace)).SetKernelFn(run);
}

}  // namespace

template <>
phi::Attribute ReadAttr<double>(const paddle::any& carried) {
  std::istringstream text(paddle::any_cast<std::string>(carried));
  text.imbue(std::locale::classic());
  double value = 0;
  PADDLE_EXT_REQUIRE(text >> value, "An attribute must be a finite number, but is %s.", text.str());
  return value;
}

MetaList MetaListAt(phi::KernelContext& ctx, int index, const char* op, const char* name) {
  MetaList list{op, name, {}};
  const auto& [begin, end] = ctx.InputRangeAt(index);
  list.items.reserve(end - begin);
  for (int i = begin; i < end && ctx.MutableInputAt(i); ++i) {
    list.items.push_back({op, name, i - begin, phi::MetaTensor(ctx.MutableInputAt(i))});
  }
  return list;
}

Meta MetaAt(phi::KernelContext& ctx, int index, const char* op, const char* name) {
  return {op, name, -1, phi::MetaTensor(ctx.MutableInputAt(ctx.InputRangeAt(index).first))};
}

void Run(const Op& op, paddle::CustomOpKernelContext& call) {
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    PADDLE_EXT_REQUIRE(op.inputs[i].optional || First(call, i), "%s: %s is required.", op.name,
                       op.inputs[i].name);
  }
  const phi::Place place = PlaceOf(call);
  const phi::Kernel& kernel = SelectKernel(op, call, place);
  phi::KernelContext ctx(paddle::experimental::DeviceContextPool::Instance().GetMutable(place));

  std::vector<paddle::Tensor> casts;
  std::vector<paddle::small_vector<const phi::TensorBase*>> tensors(op.inputs.size());
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const auto& [begin, end] = call.InputRangeAt(i);
    if (!First(call, i)) tensors[i].push_back(nullptr);
    for (size_t j = begin; j < end && First(call, i); ++j) {
      const paddle::Tensor* tensor = &call.MutableInputAt(j);
      PADDLE_EXT_REQUIRE(tensor->is_dense_tensor(), "%s: %s must be dense.", op.name,
                         op.inputs[i].name);
      if (op.inputs[i].trans_dtype && tensor->dtype() != kernel.InputAt(i).dtype) {
        tensor = &casts.emplace_back(tensor->cast(kernel.InputAt(i).dtype));
      }
      const auto* dense = static_cast<const phi::DenseTensor*>(tensor->impl().get());
      PADDLE_EXT_REQUIRE(dense->numel() == 0 || (dense->initialized() && dense->place() == place),
                         "%s: %s must hold data on %s, like the other tensors.", op.name,
                         op.inputs[i].name, place.DebugString());
      tensors[i].push_back(dense);
    }
    ctx.EmplaceBackInputs(tensors[i]);
  }
  for (size_t i = 0; i < op.attrs.size(); ++i)
    ctx.EmplaceBackAttr(op.attrs[i].read(call.Attrs()[i]));
  for (const auto& output : op.outputs) {
    paddle::small_vector<phi::TensorBase*> written;
    for (const auto* tensor : tensors[output.input]) {
      written.push_back(const_cast<phi::TensorBase*>(tensor));
    }
    ctx.EmplaceBackOutputs(std::move(written));
  }
  op.infer_meta(ctx);
  kernel(&ctx);
}

bool Register(const Op& op, paddle::KernelFunc run) {
  // Declared outputs would reject leaf parameters in dynamic mode, and cost three times as much.
  RegisterForm(op, run, "_dynamic", /*keep_lists=*/true, /*declare_outputs=*/false);
  // In PIR, the declaration is what keeps the write through pruning and passes.
  RegisterForm(op, run, "", /*keep_lists=*/true, /*declare_outputs=*/true);
  // A list op fails when a legacy program is translated to PIR.
  RegisterForm(op, run, "_legacy", /*keep_lists=*/false, /*declare_outputs=*/true);
  return true;
}

}  // namespace paddle_ext::glue
