#include "phi_kernels/glue/op.h"

#include <algorithm>
#include <list>
#include <typeinfo>

#include "paddle/phi/api/include/context_pool.h"

namespace paddle_ext::glue {
namespace {

bool IsPinned(const paddle::Tensor& tensor) {
  return tensor.initialized() && tensor.place().GetType() == phi::AllocationType::GPUPINNED;
}

// Paddle's == hashes both places, in another library.
bool IsSame(const phi::Place& a, const phi::Place& b) {
  return a.GetType() == b.GetType() && a.GetDeviceId() == b.GetDeviceId();
}

// A kernel runs where it writes. Tensors with no elements may have no place, and no kernel runs on
// pinned memory.
phi::Place PlaceOf(const Op& op, const Call& call) {
  for (const Op::Output& output : op.outputs) {
    for (const paddle::Tensor* tensor : call.inputs[output.input]) {
      PADDLE_EXT_REQUIRE(!IsPinned(*tensor),
                         "%s: %s is in pinned memory, where it can't be updated. Move it with "
                         ".cuda() or .cpu().",
                         op.name, op.inputs[output.input].name);
      if (tensor->initialized()) return tensor->place();
    }
  }
  for (const auto& tensors : call.inputs) {
    for (const paddle::Tensor* tensor : tensors) {
      if (tensor->initialized() && !IsPinned(*tensor)) return tensor->place();
    }
  }
  return phi::CPUPlace();
}

const phi::Kernel& SelectKernel(const Op& op, const Call& call, const phi::Place& place) {
  const phi::DataType dtype = op.data_type_input == kAnyType
                                  ? phi::DataType::UINT8
                                  : call.inputs[op.data_type_input][0]->dtype();
  const phi::KernelKey key(phi::TransToPhiBackend(place), phi::DataLayout::ALL_LAYOUT, dtype);
  // Paddle's fallback to a CPU kernel is not wanted: it would be handed device pointers.
  const phi::Kernel& kernel = phi::KernelFactory::Instance().SelectKernel(op.registered_name, key);
#ifndef PADDLE_EXT_WITH_CUDA
  PADDLE_EXT_REQUIRE(place.GetType() != phi::AllocationType::GPU,
                     "%s was given GPU tensors, but paddle-ext was built without CUDA. Its kernels "
                     "are for NVIDIA's GPUs only: paddle-ext doctor says how to build them.",
                     op.name);
#endif
  PADDLE_EXT_REQUIRE(kernel.IsValid(), "%s has no kernel for %s tensors on %s.", op.name,
                     phi::DataTypeToString(dtype), place.DebugString());
  return kernel;
}

// The object may be absent, and need not begin a cache line.
template <typename T>
void PrefetchWhole(const void* object) {
  const auto first = reinterpret_cast<uintptr_t>(object);
  for (uintptr_t line = first / 64; line <= (first + sizeof(T) - 1) / 64; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(line * 64));
  }
}

bool IsWritten(const Op& op, int input) {
  return std::any_of(op.outputs.begin(), op.outputs.end(),
                     [&](const Op::Output& output) { return output.input == input; });
}

}  // namespace

bool IsContiguous(const phi::DenseTensorMeta& meta) {
  int64_t stride = 1;
  for (int axis = meta.dims.size(); meta.strides.size() == meta.dims.size() && axis-- > 0;) {
    const int64_t size = meta.dims.Get()[axis];
    if (size > 1 && meta.strides.Get()[axis] != stride) return phi::product(meta.dims) == 0;
    stride *= size;
  }
  return true;
}

const phi::DenseTensor* DenseOf(const paddle::Tensor& tensor) {
  const phi::TensorBase* impl = tensor.impl().get();
  const bool is_dense = impl && typeid(*impl) == typeid(phi::DenseTensor);
  return is_dense ? static_cast<const phi::DenseTensor*>(impl) : nullptr;
}

void Prefetch(const std::vector<const paddle::Tensor*>& tensors) {
  for (const paddle::Tensor* tensor : tensors) __builtin_prefetch(tensor);
  for (const paddle::Tensor* tensor : tensors)
    PrefetchWhole<phi::DenseTensor>(tensor->impl().get());
  for (const paddle::Tensor* tensor : tensors) {
    if (const phi::DenseTensor* dense = DenseOf(*tensor))
      PrefetchWhole<phi::Allocation>(dense->Holder().get());
  }
}

MetaList MetaListAt(phi::KernelContext& ctx, int index, const char* op, const char* name) {
  const auto [begin, end] = ctx.InputRangeAt(index);
  const auto tensors = ctx.InputsBetween<phi::DenseTensor>(begin, end);
  MetaList list{op, name, std::vector<Meta>(tensors[0] ? tensors.size() : 0)};
  for (int i = 0; i < static_cast<int>(list.size()); ++i) {
    list.items[i] = {op, name, i, &tensors[i]->meta()};
  }
  return list;
}

Meta MetaAt(phi::KernelContext& ctx, int index, const char* op, const char* name) {
  const MetaList list = MetaListAt(ctx, index, op, name);
  return {op, name, -1, list ? list[0].meta : nullptr};
}

bool Run(const Op& op, const Call& call, bool checks_strides) {
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    PADDLE_EXT_REQUIRE(op.inputs[i].optional || !call.inputs[i].empty(), "%s: %s is required.",
                       op.name, op.inputs[i].name);
  }
  const phi::Place place = PlaceOf(op, call);
  const phi::Kernel& kernel = SelectKernel(op, call, place);
  phi::KernelContext ctx(paddle::experimental::DeviceContextPool::Instance().GetMutable(place));

  std::list<paddle::Tensor> copies;
  std::vector<paddle::small_vector<const phi::TensorBase*>> tensors(op.inputs.size());
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const Op::Input& input = op.inputs[i];
    if (call.inputs[i].empty()) tensors[i].push_back(nullptr);
    tensors[i].reserve(call.inputs[i].size());
    Prefetch(call.inputs[i]);
    for (const paddle::Tensor* tensor : call.inputs[i]) {
      const phi::DenseTensor* dense = DenseOf(*tensor);
      PADDLE_EXT_REQUIRE(dense, "%s: %s must be dense.", op.name, input.name);
      if (checks_strides && !IsContiguous(dense->meta())) return false;
      const bool has_data = dense->initialized(),
                 is_here = has_data && IsSame(dense->place(), place);
      // Static AMP hands Adam its flag on the host, and a DataLoader gives pinned tensors.
      if (has_data && !is_here && !IsWritten(op, i) &&
          ((!input.is_list && dense->numel() == 1) || IsPinned(*tensor))) {
        dense =
            DenseOf(*(tensor = &copies.emplace_back(tensor->copy_to(place, /*blocking=*/true))));
      } else {
        PADDLE_EXT_REQUIRE(is_here || dense->numel() == 0,
                           "%s: %s must hold data on %s, like the other tensors.", op.name,
                           input.name, place.DebugString());
      }
      if (input.trans_dtype && tensor->dtype() != kernel.InputAt(i).dtype) {
        dense = DenseOf(copies.emplace_back(tensor->cast(kernel.InputAt(i).dtype)));
      }
      tensors[i].push_back(dense);
    }
    ctx.EmplaceBackInputs(tensors[i]);
  }
  for (const phi::Attribute& attr : call.attrs) ctx.EmplaceBackAttr(attr);
  for (const auto& output : op.outputs) {
    const auto& read = tensors[output.input];
    const auto* first = const_cast<phi::TensorBase* const*>(read.data());
    ctx.EmplaceBackOutputs(paddle::small_vector<phi::TensorBase*>(first, first + read.size()));
  }
  op.infer_meta(ctx);
  kernel(&ctx);
  return true;
}

}  // namespace paddle_ext::glue
